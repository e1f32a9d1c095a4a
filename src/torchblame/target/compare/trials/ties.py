"""Ties that no rounding can break: between equal inputs or whole numbers that are scaled or shifted alike.

A function such as `exp` can break one: on a CPU, the end of a loop may use another approximation than the rest.
"""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from torchblame.target.compare.reference.interception import argument, base_name
from torchblame.target.compare.trials.jumps import FIRST_WINS

_SCALING = ("add", "sub", "rsub", "mul", "div", "_to_copy", "neg", "abs", "relu", "clamp", "clamp_min", "clamp_max")


class FirmTies:
    """Follows such values through a float64 run."""

    def __init__(self) -> None:
        self._unlike = WeakIdKeyDictionary()
        """For each such tensor, the dimensions from the end along which its elements were not treated alike."""
        self._computed = WeakIdKeyDictionary()
        self._has_mutated = False

    def follow(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        """Notes an op, and returns its result, in which a chosen index is now the first of its firm tie."""
        name = base_name(op) if op.namespace == "aten" else ""
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor):
                self._computed[each] = None
        if op._schema.is_mutable:
            self._unlike.clear()
            self._has_mutated = True
        elif name in FIRST_WINS and args[0] in self._unlike:
            return self._first_of_tie(args[0], argument(op, args, kwargs, "dim"), result)
        elif name == "mean" and _is_whole(args[0]):
            self._unlike[result] = set()
        elif name in _SCALING and isinstance(x := args[0], torch.Tensor) and self._is_firm(x):
            others = [each for each in args[1:] if isinstance(each, torch.Tensor)]
            varying = {dim for each in others for dim in range(-each.dim(), 0) if each.shape[dim] > 1}
            self._unlike[result] = varying | self._unlike.get(x, set())
        return result

    def _is_firm(self, x: Any) -> bool:
        is_input = x not in self._computed and not self._has_mutated  # The write may have gone through a view.
        return is_input or x in self._unlike or _is_whole(x)

    def _first_of_tie(self, x: Any, dim: int | None, result: Any) -> Any:
        index, unlike = result[1] if isinstance(result, tuple) else result, self._unlike[x]
        if index.dtype == x.dtype or x.numel() <= 1 or (unlike if dim is None else dim % x.dim() - x.dim() in unlike):
            return result
        rows = x.flatten() if dim is None else x.movedim(dim, -1)
        chosen = rows.gather(-1, index.reshape(*rows.shape[:-1], 1))
        first = torch.where(chosen.isnan(), rows.isnan(), rows == chosen).byte().argmax(-1).reshape(index.shape)
        return (result[0], first) if isinstance(result, tuple) else first


def _is_whole(tensor: Any) -> bool:
    return tensor.is_floating_point() and not tensor.frac().any()
