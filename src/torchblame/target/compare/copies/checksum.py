"""Detects any write to a tensor without keeping a copy of it."""

import ctypes
import zlib
from collections.abc import Hashable
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from torchblame.target.compare.copies.snapshots import memory_of, version_of

_CHUNK_BYTES = 16 << 20


def state_of(tensor: Any, *, read_data: bool) -> Hashable:
    """Returns a value that changes when the tensor is written to.

    The version counter is free, but misses writes through `.data`, NumPy or a raw pointer. Those need `read_data`.
    """
    readable = read_data and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    return version_of(tensor), tensor.shape, tensor.stride(), _checksum(tensor) if readable else None


def _checksum(tensor: Any) -> int:
    """Returns the CRC of the bytes that the tensor spans. On a CPU nothing is copied, elsewhere a chunk at a time."""
    if (memory := memory_of(tensor)) is None:
        return 0
    storage = tensor.untyped_storage()
    start, end = memory[1], min(memory[2], storage.nbytes())
    checksum = 0
    with _disable_current_modes():
        raw = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
        for position in range(start, end, _CHUNK_BYTES):
            chunk = raw[position : min(position + _CHUNK_BYTES, end)].cpu()
            checksum = zlib.crc32((ctypes.c_char * len(chunk)).from_address(chunk.data_ptr()), checksum)
    return checksum
