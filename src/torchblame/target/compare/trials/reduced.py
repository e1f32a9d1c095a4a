"""The narrower precision in which torch may multiply float32 tensors, as TF32 does."""

from collections.abc import Collection
from typing import Any

import torch

_AS_NARROW_AS = {"tf32": torch.float16, "bf16": torch.bfloat16}


def reduced_dtypes(device_types: Collection[str], *, multiplies: bool, convolves: bool) -> set[Any]:
    """Returns dtypes as narrow as the precisions that torch is allowed, whether or not a kernel uses them."""
    backends, on_cuda, used = torch.backends, "cuda" in device_types, []
    if device_types and multiplies:
        used.append(backends.cuda.matmul if on_cuda else backends.mkldnn.matmul)
    if device_types and convolves:
        used.append(backends.cudnn.conv if on_cuda else backends.mkldnn.conv)
    return {_AS_NARROW_AS[each.fp32_precision] for each in used if each.fp32_precision in _AS_NARROW_AS}
