"""Stands for a tensor in float64 without the memory of one: each op gets a conversion of what it reads."""

from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from torchblame.target.compare.copies.heap import allocate_bytes

_aten = torch.ops.aten
_PICKING = (_aten.embedding, _aten.index_select, _aten.index, _aten.gather, _aten.take)
_RETYPING = (_aten.view.dtype, _aten._nested_view_from_jagged.default, _aten._nested_view_from_buffer.default)


class Widened(torch.Tensor):
    """A read-only wide view of a narrower tensor, which may be the program's own."""

    narrow: Any

    @staticmethod
    def __new__(cls, narrow: Any, dtype: Any = torch.float64) -> Any:
        layout = {"strides": narrow.stride(), "storage_offset": narrow.storage_offset(), "device": narrow.device}
        wide = torch.Tensor._make_wrapper_subclass(cls, narrow.shape, dtype=dtype, **layout)
        wide.narrow = narrow
        return wide

    def __repr__(self) -> str:
        return f"Widened({self.narrow!r})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first = args[0] if isinstance(args[0], cls) else None
        if op._schema.is_mutable and isinstance(kwargs.get("out", first), cls):
            raise TypeError(f"{op} writes to an input only in float64")
        if first is not None and op.is_view and op not in _RETYPING:
            return tree_map_only(
                torch.Tensor, lambda view: cls(view, first.dtype), op(first.narrow, *args[1:], **kwargs)
            )
        if first is not None and op.overloadpacket in _PICKING and "out" not in kwargs:
            return op(first.narrow, *args[1:], **kwargs).to(first.dtype)
        return op(*materialized(args), **materialized(kwargs))


def materialized(tree: Any) -> Any:
    """Replaces each `Widened` in the tree by a real tensor of its dtype."""
    return tree_map_only(Widened, _converted, tree)


def _converted(wide: Widened) -> Any:
    with _disable_current_modes():  # A mode is still on if it has left this op to a wrapper among the arguments.
        like = torch.empty_like(wide.narrow, device="meta")
        room = allocate_bytes(wide.element_size() * like.numel(), wide.device).view(wide.dtype)
        return room.as_strided(like.shape, like.stride()).copy_(wide.narrow)
