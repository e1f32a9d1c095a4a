"""The metadata of real and fake tensors, as plain values that keep no tensor alive."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

Extent = int | None
"""None where a fake kernel says that the size depends on the data."""


class Unknown:
    """A number that a fake kernel says depends on the data."""


@dataclass(frozen=True)
class Memory:
    identity: int
    address: int
    """Zero for a fake tensor."""
    size: int

    def overlaps(self, other: "Memory") -> bool:
        """Whether the two share bytes. Addresses count, since NumPy or DLPack may wrap old memory in a new storage."""
        if self.identity == other.identity:
            return True
        if not (self.address and other.address):
            return False
        return self.address < other.address + other.size and other.address < self.address + self.size


@dataclass(frozen=True)
class Metadata:
    identity: int
    shape: tuple[Extent, ...]
    dtype: Any
    device: Any
    layout: str
    requires_grad: bool
    strides: tuple[Extent, ...] = ()
    offset: Extent = None
    conjugate: bool = False
    negative: bool = False
    memory: Memory | None = None
    """None for a tensor that is not one strided block."""

    def __repr__(self) -> str:
        text = f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)} {self.device} strides={self.strides}"
        return f"{text} offset={self.offset}" if self.offset else text


def is_strided(tensor: Any) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor._is_zerotensor())


def is_subclass(tensor: Any) -> bool:
    """Whether the tensor's class takes over its ops. That of a Parameter does not."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def describe(value: Any) -> Any:
    """Returns `value` with Metadata in place of each tensor, and lists in place of tuples."""
    return map_leaves(_describe_leaf, value)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    return [map_leaves(function, item) for item in value] if isinstance(value, (list, tuple)) else function(value)


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, (list, tuple)):
        for index, item in enumerate(value):
            yield from leaves(item, f"{path}[{index}]")
    else:
        yield path, value


def _describe_leaf(value: Any) -> Any:
    if isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        return Unknown()
    if not isinstance(value, torch.Tensor):
        return value
    fake = isinstance(value, FakeTensor)
    # A gradient that comes from autograd's record of the kernel's own steps is no part of what the kernel returns.
    requires_grad = value.requires_grad and value.grad_fn is None
    shape = () if value.is_nested else tuple(map(_known, value.shape))
    layout = "nested" if value.is_nested else str(value.layout).removeprefix("torch.")
    basics = id(value), shape, value.dtype, value.device, layout, requires_grad
    if not is_strided(value) or (is_subclass(value) and not fake):
        return Metadata(*basics)
    storage = value.untyped_storage()
    memory = Memory(storage._cdata, 0 if fake else _address(storage), _known(storage.nbytes()) or 0)
    strides, offset = tuple(map(_known, value.stride())), _known(value.storage_offset())
    return Metadata(*basics, strides, offset, value.is_conj(), value.is_neg(), memory)


def _known(size: Any) -> Extent:
    return size if isinstance(size, int) else size.node.maybe_as_int()


def _address(storage: Any) -> int:
    try:
        return int(storage.data_ptr())
    except RuntimeError:  # Lazy devices have storages with nothing behind them.
        return 0
