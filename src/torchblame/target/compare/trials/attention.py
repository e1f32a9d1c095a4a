"""Fused attention, which has no float64 kernel and keeps its dropout mask to itself.

A reference run takes torch's plain formula instead, and is given the mask that the fused kernel drew.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only

from torchblame.target.compare.reference.ambient import RandomState
from torchblame.target.compare.reference.interception import argument, base_name
from torchblame.target.patching import Patch, assigned, patches


def drops_out(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this is the forward of a kernel behind `scaled_dot_product_attention`, with dropout."""
    name = base_name(op)
    is_forward = name.startswith("_scaled_dot_product_") and not name.endswith("_backward")
    return bool(is_forward and argument(op, args, kwargs, "dropout_p"))


@patches
def by_formula() -> Iterator[Patch]:
    """Makes attention take the plain formula, even where the graph itself asks for another kernel."""
    yield sdpa_kernel(SDPBackend.MATH)
    yield assigned(torch._C, **{name: lambda _: None for name in dir(torch._C) if name.startswith("_set_sdp_use_")})


@dataclass(frozen=True)
class _Blank:
    shape: Any
    strides: Any
    dtype: Any
    device: Any

    def zeros(self) -> Any:
        tensor = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)
        tensor.untyped_storage().fill_(0)
        return tensor


class HiddenMask:
    """What it takes to make a fused kernel draw the same mask again. It holds none of the call's tensors."""

    def __init__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], state: RandomState) -> None:
        self._op, self._state = op, state
        self._call = tree_map_only(
            torch.Tensor, lambda x: _Blank(x.shape, x.stride(), x.dtype, x.device), (args, kwargs)
        )

    def reveal(self) -> Any:
        """Returns which keys each query kept.

        With all else zero, each key gets the same weight. A value that is one in a single place then puts that key's
        weight into that place of the output, unless it was dropped. So each call shows as many keys as a head is wide.
        """
        args, kwargs = tree_map_only(_Blank, _Blank.zeros, self._call)
        value, parts = args[2], []
        keys, width = value.shape[-2:]
        now = RandomState.of(frozenset(self._state.states) - {None})
        try:
            for first in range(0, keys, width):
                ones = value[..., first : first + width, :].diagonal(0, -2, -1).fill_(1)
                self._state.restore()
                parts.append(self._op(*args, **kwargs)[0][..., : ones.shape[-1]] != 0)
                ones.fill_(0)
        finally:
            now.restore()
        return torch.cat(parts, -1)
