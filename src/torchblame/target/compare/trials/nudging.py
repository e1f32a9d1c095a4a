"""Runs a graph in its own dtypes, and moves each result by as much as another correct kernel might.

The spread of such runs shows, for each element of a call's results, what rounding can do to it. Exact values stay as
they are: those that an op only moves or picks, and round numbers such as 0, -0, 3 and 0.25.
"""

import math
import random
from functools import cache
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from torchblame.target.compare.copies.chunks import chunks
from torchblame.target.compare.copies.snapshots import is_plain, memory_of
from torchblame.target.compare.reference.interception import Interceptor, argument, base_name
from torchblame.target.compare.reference.writes import storages_of
from torchblame.target.compare.trials import summation
from torchblame.target.compare.trials.accuracy import (
    Accuracy,
    accuracy_of,
    computes_with_scalars,
    is_approximated,
    leaves_uninitialised,
    multiplies,
    rounds_once,
    saturates,
)
from torchblame.target.compare.trials.bounds import spare_the_gpu
from torchblame.target.compare.trials.typical import typical

_FINEST = 2.0**-30
"""Float64 counts as no finer than this, since there is no wider reference to measure its errors by."""
_FINEST_STEP = 2.0**-46
"""The same for an op that rounds once, as an addition does."""
_SINGLE = torch.finfo(torch.float32).eps
_STEP = 0.6
"""The largest nudge in units of a dtype's epsilon. It moves about a third of all values to a neighbour."""
_APPROXIMATION = 1.0
"""The further epsilons by which a function such as `tanh` may be off."""
_STATISTICS = ("running_mean", "running_var")
_CANCELLED = 64
"""A result this many times smaller than the typical one is not taken for exact."""
_LOSS = 5e-5
"""The relative error beyond which a shortcut such as `exp(x) - 1` for `expm1` is a fault."""


@cache
def epsilon(dtype: Any) -> float:
    """Returns the unit of an op's relative error."""
    return max(float(torch.finfo(dtype).eps), _FINEST)


@cache
def last_digit(dtype: Any) -> float:
    """Returns the relative size of a difference that needs no explaining."""
    return max(float(torch.finfo(dtype).eps), _FINEST_STEP)


class Nudged(Interceptor):
    def __init__(
        self, seed: int, products: float = 0.0, strength: float = 1.0, *, fully: bool = False, scalars: float = 0.0
    ) -> None:
        """`products` is the epsilon at which float32 matrices may be multiplied, if that is coarser than their own.

        With `fully`, each value moves as far as it may, up or down. Otherwise many fall back to where they were.
        `scalars` is how far the Python floats that go into arithmetic may be off.
        """
        super().__init__()
        self.fully, self.scalars = fully, scalars
        self.chance, self.products, self.step = random.Random(seed), products, strength * _STEP

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        spare_the_gpu(op, args, kwargs)
        if leaves_uninitialised(op):
            return _garbage(op(*args, **kwargs))
        if self.scalars and computes_with_scalars(op):
            args, kwargs = tree_map_only(float, self._nudged_scalar, (args, kwargs))
        accuracy = accuracy_of(op)
        if accuracy is Accuracy.EXACT or _only_moves(op, args, kwargs):
            return op(*args, **kwargs)
        if op is torch.ops.aten._foreach_norm.Scalar:  # Each norm is a sum of its own.
            return [self.run(torch.ops.aten.linalg_vector_norm.default, (x, *args[1:]), kwargs) for x in args[0]]
        terms, round_too = 1, saturates(op)
        if (place := _inner_operand(op, args)) is not None:
            operand, terms = args[place], summation.terms(op, args, kwargs, args[place])
            args = (*args[:place], self._nudged_operand(op, operand, terms), *args[place + 1 :])
            # A sum of inexact terms is round only by luck.
            round_too = round_too or ((terms > 1 or multiplies(op)) and not torch.equal(args[place], operand))
        result = op(*args, **kwargs)
        if op.namespace != "aten":  # A custom op may hand out a tensor that it keeps, such as a cached table.
            given = storages_of([args, kwargs])
            result = tree_map(lambda leaf: leaf.clone() if _is_new(leaf, given) else leaf, result)
        for tensor in _written(op, args, kwargs, result):
            inside = 0.0 if place is None else summation.error_of_result(op, terms, operand, tensor)
            inside += _APPROXIMATION if is_approximated(op) else 0.0
            unit = last_digit if rounds_once(op) else epsilon
            size = self.step * unit(tensor.dtype) + inside * _computed_in(tensor.dtype)
            if inside and summation.normalises(op) and tensor.shape == operand.shape:
                shared = summation.sharing_statistics(op, args, kwargs, tensor)
                if tensor.element_size() >= 4:
                    self._move_together(tensor, shared, inside * epsilon(tensor.dtype))
                else:
                    self._miss_the_mean(tensor, operand, shared, argument(op, args, kwargs, "eps"), inside * _SINGLE)
            self.nudge(tensor, size, accuracy, round_too=round_too)
        for tensor in _running_statistics(op, args, kwargs):
            inside = _APPROXIMATION + summation.error_of_term(terms) * _momentum(op, args, kwargs)
            self.nudge(tensor, self.step * epsilon(tensor.dtype) + inside * _computed_in(tensor.dtype), accuracy)
        return result

    def _nudged_scalar(self, value: float) -> float:
        is_round = not math.isfinite(value) or (value * 256).is_integer()
        return value if is_round else value * (1 + self.scalars * self.chance.uniform(-1, 1))

    def _nudged_operand(self, op: Any, operand: Any, terms: int) -> Any:
        """Returns a nudged copy. Each term of a sum that cancels leaves its own error, however small the sum is."""
        if op._schema.is_mutable or operand.element_size() < 4:  # Narrower dtypes are summed in float32.
            return operand
        coarse = self.products if multiplies(op) and operand.dtype is torch.float32 else 0.0
        own, copy = epsilon(operand.dtype), operand.clone()
        self.nudge(copy, self.step * max(own, coarse) + summation.error_of_term(terms) * own, Accuracy.RELATIVE)
        return copy

    def _move_together(self, tensor: Any, dims: list[int], size: float) -> None:
        """Scales and shifts each slice as a whole. A later average keeps such an error, and loses independent ones."""
        if dims and tensor.numel():
            usual = torch.linalg.vector_norm(tensor, 1, dims, keepdim=True).nan_to_num_(0, 0)
            usual *= usual.numel() / tensor.numel()
            draws = torch.Generator().manual_seed(self.chance.getrandbits(32))
            scale, shift = (2 * size * (torch.rand(2, *usual.shape, generator=draws, device="cpu") - 0.5)).to(tensor)
            tensor.addcmul_(tensor, scale).addcmul_(usual, shift)

    def _miss_the_mean(self, tensor: Any, operand: Any, dims: list[int], eps: float | None, size: float) -> None:
        """Shifts each slice as an error in its mean would. In a narrow dtype that shows only where it is constant."""
        if dims and eps and tensor.numel():
            variance, mean = torch.var_mean(operand.float(), dims, correction=0, keepdim=True)
            draws = torch.Generator().manual_seed(self.chance.getrandbits(32))
            chance = torch.rand(mean.shape, generator=draws, device="cpu").to(mean) * 2 - 1
            tensor.add_((size * chance * mean * (variance + eps).rsqrt()).nan_to_num_(0, 0, 0))

    def nudge(self, tensor: Any, size: float, accuracy: Accuracy, *, round_too: bool = False) -> None:
        """Moves the elements in place, equal ones alike, and none across 0 or past 1. `size` is relative."""
        if tensor.is_complex():
            tensor, accuracy = torch.view_as_real(tensor), Accuracy.TYPICAL
        whole, width = (torch.int64, 64) if tensor.dtype is torch.float64 else (torch.int32, 32)
        scrambler = self.chance.getrandbits(width - 1) | 1
        for (piece,) in chunks(tensor):
            values = piece if piece.element_size() >= 4 else piece.float()
            bits, own = values.view(whole), values.abs()
            reach = _reach(own.nan_to_num(0, 0), size, accuracy, _computed_in(tensor.dtype))
            chance = (bits * scrambler).to(values.dtype).div_(2.0 ** (width - 1))
            moved = torch.addcmul(own, chance.sign_() if self.fully else chance, reach).abs_()
            moved = torch.where(own <= 1, moved.clamp(max=1), moved).copysign_(values)
            stays = own == 0
            if not round_too:  # What is left after cancelling has few digits too, but is not exact.
                stays |= _is_round(bits, own, tensor.dtype) & (own * (_CANCELLED * size) > reach)
            piece.copy_(torch.where(stays, values, moved))


def _is_round(bits: Any, own: Any, dtype: Any) -> Any:
    """Marks the numbers whose last third of digits is zero, or two thirds where most of the others are not round.

    One float32 in 256 passes the first test by luck, and would have no excuse in any run.
    """
    digits = -int(math.log2(torch.finfo(dtype).eps))
    third = digits // 3 + 1
    if dtype.itemsize < 4:  # Its bits are those of a float32.
        return (bits & (1 << 23 - digits + third) - 1) == 0
    last = bits & (1 << third) - 1
    is_usual = 2 * last.count_nonzero() <= own.count_nonzero()
    return torch.where(is_usual, last, bits & (1 << 2 * third) - 1) == 0


def _reach(own: Any, size: float, accuracy: Accuracy, digit_of_one: float) -> Any:
    """Returns how far each element may move, given their absolute values."""
    if accuracy is Accuracy.RELATIVE:
        return own * size
    scale = torch.maximum(own, typical(own, own > 0))
    if accuracy is Accuracy.TYPICAL:
        return scale * size
    return torch.maximum(scale * size, (scale * _LOSS).clamp_(max=3 * digit_of_one))


def _garbage(tensor: Any) -> Any:
    """Fills with what no program would compute, so that whatever reads uninitialised memory stands out."""
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.fill_(torch.nan)
    return tensor.fill_(True if tensor.dtype is torch.bool else torch.iinfo(tensor.dtype).max)


def _only_moves(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether an op that can round does not in this call, such as a cast that widens or a scatter that adds nothing."""
    name = base_name(op)
    if name == "_to_copy" and isinstance(args[0], torch.Tensor):  # Under vmap it is given Python numbers too.
        return bool((kwargs.get("dtype") or args[0].dtype).itemsize >= args[0].element_size())
    if name == "round":
        return not kwargs.get("decimals")
    if name in ("index_put", "scatter"):
        return not (argument(op, args, kwargs, "accumulate") or argument(op, args, kwargs, "reduce"))
    return False


def _can_be_nudged(value: Any) -> bool:
    if not (isinstance(value, torch.Tensor) and is_plain(value) and memory_of(value)):
        return False
    inexact = (value.is_floating_point() or value.is_complex()) and value.element_size() > 1
    return inexact and not (value.is_conj() or value.is_neg())


def _inner_operand(op: Any, args: tuple[Any, ...]) -> int | None:
    """Returns the place of the operand that the op adds up, or scales as `exp` does. That is not a product's bias."""
    one_by_one = torch.Tag.pointwise in op.tags or base_name(op) in ("_to_copy", "native_dropout")
    if op.namespace != "aten" or (one_by_one and not saturates(op)):
        return None
    places = [place for place, arg in enumerate(args[:2]) if _can_be_nudged(arg)]
    return next((place for place in places if args[place].dim() > 1), places[0] if places else None)


def _written(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> list[Any]:
    """Returns the tensors that the op made or says that it writes to. Any other may be the program's own memory."""
    given = storages_of([args, kwargs])
    made = [leaf for leaf in tree_leaves(result) if _is_new(leaf, given)]
    names = [each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
    names = [name for name in names if name not in _STATISTICS]
    changed = [leaf for name in names for leaf in tree_leaves(argument(op, args, kwargs, name)) if _can_be_nudged(leaf)]
    return [tensor for tensor in (*made, *changed) if not _overlaps_itself(tensor)]


def _is_new(value: Any, given: set[Any]) -> bool:
    return _can_be_nudged(value) and not storages_of([value]) & given


def _momentum(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Returns batch norm's momentum, for which cuDNN has another name."""
    return argument(op, args, kwargs, "momentum") or argument(op, args, kwargs, "exponential_average_factor")


def _running_statistics(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Returns the buffers that batch norm has updated. Only their change holds the error of a sum."""
    if base_name(op).endswith("_functional") or not (
        argument(op, args, kwargs, "training") and _momentum(op, args, kwargs)
    ):
        return []
    return list(filter(_can_be_nudged, (argument(op, args, kwargs, name) for name in _STATISTICS)))


def _overlaps_itself(tensor: Any) -> bool:
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _computed_in(dtype: Any) -> float:
    """Returns the epsilon of the dtype in which kernels compute results of this one."""
    return min(epsilon(dtype), _SINGLE)
