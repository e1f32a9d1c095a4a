"""The narrower precision in which torch may multiply float32 tensors, as TF32 does."""

from collections.abc import Collection
from typing import Any

import torch

_AS_NARROW_AS = {"tf32": torch.float16, "bf16": torch.bfloat16}


def reduced_dtypes(device_types: Collection[str], *, multiplies: bool, convolves: bool) -> set[Any]:
    """It is only allowed, so eager and compiled code may differ in whether they use it."""
    backends, used = torch.backends, []
    if "cuda" in device_types:
        used += [backends.cuda.matmul] * multiplies + [backends.cudnn.conv] * convolves
    elif device_types:
        used += [backends.mkldnn.matmul] * multiplies + [backends.mkldnn.conv] * convolves
    return {_AS_NARROW_AS[each.fp32_precision] for each in used if each.fp32_precision in _AS_NARROW_AS}
