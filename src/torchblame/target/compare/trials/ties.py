"""Ties that no rounding can break: between equal whole numbers that are scaled or shifted alike, as shares of votes."""

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from torchblame.target.compare.reference.interception import argument, base_name
from torchblame.target.compare.trials.jumps import FIRST_WINS

_SCALING = ("add", "sub", "rsub", "mul", "div", "_to_copy")


class FirmTies:
    """Follows such values through a float64 run."""

    def __init__(self) -> None:
        self._unlike = WeakIdKeyDictionary()
        """For each such tensor, the dimensions from the end along which its elements were not treated alike."""

    def follow(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        """Notes an op, and returns its result, in which a chosen index is now the first of its firm tie."""
        name = base_name(op)
        if op._schema.is_mutable:
            self._unlike.clear()
        elif name in FIRST_WINS and args[0] in self._unlike:
            return self._first_of_tie(args[0], argument(op, args, kwargs, "dim"), result)
        elif name == "mean" and _is_whole(args[0]):
            self._unlike[result] = set()
        elif name in _SCALING and isinstance(x := args[0], torch.Tensor) and (x in self._unlike or _is_whole(x)):
            others = [each for each in args[1:] if isinstance(each, torch.Tensor)]
            varying = {dim for each in others for dim in range(-each.dim(), 0) if each.shape[dim] > 1}
            self._unlike[result] = varying | self._unlike.get(x, set())
        return result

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
