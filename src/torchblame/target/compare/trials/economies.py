"""Ways to a reference when float64 does not fit into the device's memory."""

from dataclasses import dataclass
from typing import Any

import psutil
import torch

_RESERVE = 1 << 30


@dataclass(frozen=True)
class Economy:
    floats: Any = torch.float64
    """The dtype that narrower floats are widened to."""
    device: Any = None
    """Where the run takes place, if not where the program's does."""


NONE, FLOAT32, ON_CPU = Economy(), Economy(floats=torch.float32), Economy(device=torch.device("cpu"))


def economies(*, narrow: bool, accelerated: bool) -> list[Economy]:
    """Returns the ways that a call allows, the quickest first."""
    return [NONE, *([FLOAT32] if narrow else []), *([ON_CPU] if accelerated else [])]


def is_out_of_memory(error: Exception) -> bool:
    """The CPU's allocator, cuBLAS and cuDNN say so only in words."""
    words = ("out of memory", "can't allocate memory", "not enough memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED")
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or any(each in str(error) for each in words)


def need_host_memory(size: int) -> None:
    """Raises unless the host can spare these bytes. Running out there would get the program killed."""
    if psutil.virtual_memory().available < size + _RESERVE:
        raise MemoryError("neither the device nor the host has enough memory")
