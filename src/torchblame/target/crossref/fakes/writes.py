"""Notices when a kernel writes to an argument that its schema calls read-only, or returns memory that it keeps."""

import ctypes
import weakref
import zlib
from collections.abc import Hashable
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from torchblame.target.compare.copies.snapshots import memory_of, version_of
from torchblame.target.crossref.fakes.calls import OpCall
from torchblame.target.crossref.fakes.tensors import describe, leaves

_CHUNK_BYTES = 16 << 20


def read_only_tensors(call: OpCall) -> dict[str, Any]:
    """The tensor arguments that must not change. One that shares memory with a declared write may."""
    tensors = {
        path: (name in call.operator.mutated, leaf, describe(leaf).memory)
        for name, value in call.named_arguments().items()
        for path, leaf in leaves(value, name)
        if isinstance(leaf, torch.Tensor)
    }
    written = [memory for declared, _, memory in tensors.values() if declared and memory]
    return {
        path: tensor
        for path, (_, tensor, memory) in tensors.items()
        if memory and not any(memory.overlaps(other) for other in written)
    }


def state_of(tensor: Any, *, read_data: bool) -> Hashable:
    """A value that changes when the tensor is written to.

    The version counter is free, but misses writes through `.data`, NumPy or a raw pointer. Those need `read_data`.
    """
    readable = read_data and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    return version_of(tensor), tensor.shape, tensor.stride(), _checksum(tensor) if readable else None


def _checksum(tensor: Any) -> int:
    """Of the bytes from the tensor's first element to its last. On a CPU nothing is copied, elsewhere one chunk."""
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


class ReturnedMemory:
    """The storages that an op has returned and that are still alive."""

    def __init__(self) -> None:
        self._storages: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def returned_again(self, result: Any) -> list[str]:
        """Notes the storages in `result`, and gives the paths of the outputs whose storage was noted before."""
        storages = {
            path: leaf.untyped_storage()
            for path, leaf in leaves(result, "output")
            if isinstance(leaf, torch.Tensor) and describe(leaf).memory and leaf.numel()
        }
        again = [path for path, storage in storages.items() if storage._cdata in self._storages]
        self._storages.update({storage._cdata: storage for storage in storages.values()})
        return again
