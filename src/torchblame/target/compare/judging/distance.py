"""How far apart two tensors are, relative to their own scale."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from torchblame.model.checks.tolerances import Precision, narrowest
from torchblame.target.compare.copies.chunks import chunks
from torchblame.target.compare.trials.nudging import last_digit

_MASK_SIZE = 1e4
_LEAST_SQUARED = 1e-15
"""The square of anything much smaller is lost in float32."""
_BY_CHANCE = 2
"""So many elements count as spoiled in any value, since a few lie near zero by chance."""


def precision_of(dtypes: Iterable[Any]) -> Precision:
    """Returns the precision of the narrowest floating-point dtype."""
    return narrowest(str(each).removeprefix("torch.") for each in dtypes if each.is_floating_point or each.is_complex)


def numbers(value: Any) -> Any:
    """Returns the value as a real, dense, detached tensor."""
    if not isinstance(value, torch.Tensor):
        return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    value = value.detach()
    if value.layout is not torch.strided:
        value = value.to_dense()
    if value.is_complex():
        value = torch.view_as_real(value.resolve_conj())
    return value


def pieces(*tensors: Any) -> Iterator[tuple[Any, ...]]:
    """Yields matching chunks of tensors of one shape, with floats of at least 32 bits."""
    for views in chunks(*tensors):
        yield tuple(x.float() if x.is_floating_point() and x.element_size() < 4 else x for x in views)


@dataclass(frozen=True)
class Magnitude:
    """The root mean square, which shows a small error in all elements, and the peak, which shows a large one in one."""

    rms: float
    peak: float

    @classmethod
    def of(cls, tensor: Any) -> "Magnitude":
        if not tensor.numel():
            return cls(0.0, 0.0)
        low, high = torch.aminmax(tensor)
        peak = max(abs(low.item()), abs(high.item()))
        if peak == 0 or not math.isfinite(peak):
            return cls(peak, peak)
        unit = 1.0 if 1e-12 < peak < 1e12 else peak  # Squares must stay in range.
        norm = torch.linalg.vector_norm(tensor if unit == 1.0 else tensor.double() / unit).item()
        return cls(unit * norm / math.sqrt(tensor.numel()), peak)

    @classmethod
    def of_all(cls, tensors: Iterable[Any]) -> "Magnitude":
        """Returns the magnitude of all their elements together."""
        sizes = [(cls.of(tensor), tensor.numel()) for tensor in tensors]
        if any(math.isnan(size.peak) for size, _ in sizes):
            return cls(math.nan, math.nan)
        count = max(sum(n for _, n in sizes), 1)
        rms = math.hypot(*(size.rms * math.sqrt(n / count) for size, n in sizes))
        return cls(rms, max((size.peak for size, _ in sizes), default=0.0))

    def relative_to(self, scale: "Magnitude") -> float:
        """Returns the larger of the two ratios to `scale`, or the absolute peak if `scale` is zero."""
        return max(self.rms / scale.rms, self.peak / scale.peak) if scale.rms else self.peak


@dataclass(frozen=True)
class Gap:
    absolute: float
    relative: float
    non_finite: bool = False
    """Whether NaN and infinity lie in different places. The figures are about the other elements."""
    excess: float = 0.0
    """The most by which an element differs beyond its own last digit, relative to the root mean square."""
    spoiled: float = 0.0
    """The share of the elements that differ in half of their own digits, which shows small ones beside large ones."""


def gap(actual: Any, expected: Any) -> Gap:
    if not expected.is_floating_point():
        share = share_unequal(actual, expected)
        error = Magnitude.of_all(a.double() - b.double() for a, b in pieces(actual, expected) if share)
        return Gap(error.peak, share)
    if not expected.numel():
        return Gap(0.0, 0.0)
    digit, count = last_digit(expected.dtype), math.sqrt(expected.numel())
    errors, sizes, peaks, tops, excesses, spoiled = zip(
        *(_figures(a, b, digit) for a, b in pieces(actual, expected)), strict=True
    )
    error, scale = Magnitude(math.hypot(*errors) / count, max(peaks)), Magnitude(math.hypot(*sizes) / count, max(tops))
    if not any(peaks):
        return Gap(0.0, 0.0)
    non_finite = False
    if not (math.isfinite(error.rms) and error.peak > _LEAST_SQUARED and _LEAST_SQUARED < scale.peak < _MASK_SIZE):
        kept, non_finite = measurable(actual, expected), not same_kinds(actual, expected)
        error, scale = size_of_difference(actual, expected, kept), size_of(expected, kept)
    excess, share = max(0.0, *excesses) / (scale.rms or 1.0), (sum(spoiled) + _BY_CHANCE) / expected.numel()
    return Gap(error.peak, error.relative_to(scale), non_finite, excess, share)


def _figures(actual: Any, expected: Any, digit: float) -> Any:
    """Returns the norms of the error and of the value, their peaks, the excess and how many elements are spoiled.

    This runs for every result of every call, so it takes few ops and waits for a device once.
    """
    error, size, norm = (actual - expected).abs_(), expected.abs(), torch.linalg.vector_norm
    figures = norm(error), norm(size), error.max(), size.max()
    excess = error.sub_(size, alpha=digit).nan_to_num_(0).max()
    return torch.stack([*figures, excess, error.gt_(size.mul_(math.sqrt(digit))).sum()]).tolist()


def size_of(tensor: Any, kept: Any = None) -> Magnitude:
    """Returns the magnitude of the elements in the mask `kept`, or of all if it is None."""
    if kept is None:
        return Magnitude.of_all(x for (x,) in pieces(tensor))
    return Magnitude.of_all(x[mask] for x, mask in pieces(tensor, kept))


def size_of_difference(one: Any, other: Any, kept: Any) -> Magnitude:
    if kept is None:
        return Magnitude.of_all(a.double() - b for a, b in pieces(one, other))
    return Magnitude.of_all((a.double() - b)[mask] for a, b, mask in pieces(one, other, kept))


def measurable(actual: Any, expected: Any, *others: Any) -> Any:
    """Returns a mask of the elements that are finite in all, less huge fill values, which would swamp the scale.

    None stands for all elements.
    """
    peaks = [size_of(tensor).peak for tensor in (expected, actual, *others)]
    if all(map(math.isfinite, peaks)) and peaks[0] < _MASK_SIZE:
        return None
    peak = Magnitude.of_all(b.nan_to_num(0, 0, 0) for (b,) in pieces(expected)).peak

    def fill(a: Any, b: Any) -> Any:
        return (a == b) & (b.abs() >= max(_MASK_SIZE, peak / 2))

    rest = Magnitude.of_all(b.nan_to_num(0, 0, 0).masked_fill(fill(a, b), 0) for a, b in pieces(actual, expected)).peak
    kept = torch.ones_like(expected, dtype=torch.bool)
    for mask, *values in pieces(kept, actual, expected, *others):
        for each in values:
            mask.logical_and_(each.isfinite())
        if rest < peak / 100:
            mask.logical_and_(~fill(*values[:2]))
    return kept


def same_kinds(one: Any, other: Any) -> bool:
    """Whether NaN and the infinities lie in the same places."""
    if not one.is_floating_point() or all(math.isfinite(size_of(x).peak) for x in (one, other)):
        return True
    return all(torch.equal(kinds(a), kinds(b)) for a, b in pieces(one, other))


def kinds(tensor: Any) -> Any:
    """Returns 0 for a finite element, 1 and -1 for the infinities, and 2 for NaN."""
    return tensor.isposinf().char() - tensor.isneginf().char() + 2 * tensor.isnan().char()


def share_unequal(actual: Any, expected: Any) -> float:
    return float(sum(int((a != b).sum()) for a, b in pieces(actual, expected)) / max(expected.numel(), 1))
