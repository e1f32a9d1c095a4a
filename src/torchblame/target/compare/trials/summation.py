"""The error of adding up an op's terms one by one, as generated loops do. Eager adds in a tree, or in a wider dtype.

Errors are relative, and in units of the epsilon of the dtype that holds the sum.
"""

import math
from typing import Any

import torch

from torchblame.target.compare.reference.interception import argument, base_name
from torchblame.target.compare.trials.accuracy import Accuracy, accuracy_of, multiplies

_GATHERING = ("index", "scatter", "embedding")
_MOST = 1000


def terms(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], operand: Any) -> int:
    """Returns how many elements of the operand go into one sum, as far as the arguments tell."""
    name, dims = base_name(op), argument(op, args, kwargs, "dim")
    if multiplies(op) or any(word in name for word in _GATHERING) or not operand.dim():
        return 1  # Eager's kernel adds in the same way, so its own error tells.
    if torch.Tag.pointwise in op.tags:
        return 1
    if dims is not None and dims != []:
        return math.prod(operand.shape[dim] for dim in ([dims] if isinstance(dims, int) else dims))
    if shape := argument(op, args, kwargs, "normalized_shape"):
        return math.prod(shape)
    if accuracy_of(op) is Accuracy.RELATIVE:
        return int(operand.numel())
    return int(operand.numel() // operand.shape[1]) if "_norm" in name and operand.dim() > 1 else 1


def normalises(op: Any) -> bool:
    return "_norm" in base_name(op) and "backward" not in base_name(op) and accuracy_of(op) is not Accuracy.RELATIVE


def sharing_statistics(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> list[int]:
    """Returns the dimensions along which a normalisation uses one mean and one variance, and so errs in one way."""
    dims = range(result.dim())
    if shape := argument(op, args, kwargs, "normalized_shape"):
        return list(dims[-len(shape) :])
    return [*dims[2:], *([0] if argument(op, args, kwargs, "training") else [])]


def error_of_term(count: int) -> float:
    """Returns the error of each term that adds up to that of the partial sums, if those are rounded at random."""
    return 0.15 * math.sqrt(count - 1)


def error_of_result(op: Any, count: int, operand: Any, result: Any) -> float:
    """Returns the error of one of the op's results. Terms that repeat, or are lost beside a large one, err one way."""
    if multiplies(op):
        return 0.0
    if normalises(op):
        return error_of_term(count)  # Welford's method, which kernels use for these, has no such bias.
    shrunk = operand.numel() // result.numel()
    one_way = max(shrunk, count if accuracy_of(op) is Accuracy.RELATIVE else 1)
    return min(error_of_term(max(count, shrunk)) + (one_way - 1) / 24, _MOST)
