"""Asks CUDA whether a kernel has faulted.

A launch returns before its kernel runs, so the error comes from the next use of the GPU, and from every later one.
"""

import sys
import time
from typing import Any

from torchblame.debug_log import swallowed
from torchblame.model.failure import Failure
from torchblame.target.errors.chain import text_of


def streams() -> list[Any]:
    """Returns this thread's stream on each GPU in use. Waiting for the others could mean waiting for another rank."""
    torch: Any = sys.modules.get("torch")
    if not (hasattr(torch, "cuda") and torch.cuda.is_initialized()) or is_recording():
        return []
    used = filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))
    return [torch.cuda.current_stream(index) for index in used]


def is_recording() -> bool:
    """Whether launches are going into a CUDA graph. Nothing runs then, and waiting or copying would spoil the graph."""
    cuda = sys.modules["torch"].cuda
    return bool(cuda.is_initialized() and cuda.is_current_stream_capturing())


def synchronize() -> None:
    """Waits for the kernels that have been launched, and raises CUDA's error if one has faulted."""
    for stream in streams():
        stream.synchronize()


def fault(patience: float = 0.0) -> Failure | None:
    """Returns the fault that has spoilt this process's GPU context, if any. It waits at most this many seconds."""
    deadline = time.monotonic() + patience
    try:
        while not all(stream.query() for stream in streams()) and time.monotonic() < deadline:
            time.sleep(0.005)
    except Exception as error:
        swallowed("asking the GPU for its state")
        return Failure.of_device(text_of(error))
    return None


def fault_behind(error: BaseException) -> Failure | None:
    """Returns the fault that the error names, or else one that the GPU has. cuBLAS and cuDNN give only a status."""
    return (Failure.of_device(text_of(error)) if isinstance(error, RuntimeError) else None) or fault()
