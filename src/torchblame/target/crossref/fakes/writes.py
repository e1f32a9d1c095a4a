"""Notices when a kernel writes to an argument that its schema calls read-only, or returns memory that it keeps."""

import weakref
from typing import Any

import torch

from torchblame.target.crossref.fakes.calls import OpCall
from torchblame.target.crossref.fakes.tensors import describe, leaves


def read_only_tensors(call: OpCall) -> dict[str, Any]:
    """Returns the tensor arguments that must not change. One that shares memory with a declared write may."""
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
