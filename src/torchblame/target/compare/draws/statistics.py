"""The figures by which two sources of random results are told apart: place, spread, shape and dependence.

All but the place are taken from what changes between calls on the same inputs, so a large state or signal drops out.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from torchblame.model.checks.tolerances import Precision

_LEAST, _LEAST_NARROW = 0.02, 0.1
"""The smallest difference that counts, as a share of the spread."""
_MOST_PAIRS = 64

Place = tuple[int, str]
"""The index of a result, and the path of a part in it."""


def rms(tensor: Any) -> float:
    return float(torch.linalg.vector_norm(tensor)) / math.sqrt(max(tensor.numel(), 1))


def _cosine(one: Any, other: Any) -> float:
    scale = rms(one) * rms(other)
    return float((one * other).mean()) / scale if scale else math.nan


@dataclass(frozen=True)
class Scale:
    """What is usual for one result in eager."""

    center: Any
    spread: float
    grain: float
    """An element that varies by much less than this may do so through rounding alone."""
    rounding: float
    """How far rounding may move its elements."""
    is_exact: bool
    """Whether its values are whole numbers that no narrow float went into."""

    @classmethod
    def of(cls, calls: Any, rounding: float, precision: Precision) -> "Scale":
        """Takes the result of several calls, stacked, and the rounding error that it was seen to have."""
        center = calls.where(calls.isfinite(), math.nan).nanmean(0).nan_to_num()
        values = calls.where(calls.isfinite(), center)
        spread, unit = rms(values.std(0)), 2.0**-precision.bits
        size = rms(center[(values != values[0]).any(0)])
        is_exact = not precision.narrow and bool((values == values.round()).all()) and size * unit < 1
        return cls(center, spread, 16 * unit * spread + 1e-300, 4 * rounding + 2 * unit * size, is_exact)


class Sample:
    """One result of several calls in a row, stacked in float64."""

    def __init__(self, calls: Any, scale: Scale) -> None:
        self.scale, finite = scale, calls.isfinite()
        self.non_finite = 1 - int(finite.sum()) / finite.numel()
        self.values = calls.where(finite, scale.center) if self.non_finite else calls

    @cached_property
    def changes(self) -> Any:
        shifted = self.values - self.values[0]  # An element that never changes then gives exactly 0.
        return shifted - shifted.mean(0)

    @cached_property
    def spreads(self) -> Any:
        return (self.changes.square().sum(0) / (len(self.values) - 1)).sqrt()

    @property
    def varies_as_usual(self) -> bool:
        return rms(self.spreads) >= self.scale.spread / 4

    @cached_property
    def scores(self) -> Any:
        """The changes, each for the spread of its own element."""
        return self.changes / (self.spreads + self.scale.grain)

    @cached_property
    def sizes(self) -> Any:
        """How large the changes are. One mask on values of either sign shows in these, and not in the scores."""
        sizes = self.changes.abs().sqrt()
        return sizes - sizes.mean()

    @cached_property
    def likeness(self) -> Any:
        """How much more or less alike each two calls are than on average. That evens out over independent elements."""
        scores = self.scores.flatten(1) if self.scores.dim() > 1 else self.scores[:, None]
        products, calls = scores @ scores.T, len(scores)
        centering = torch.eye(calls, dtype=scores.dtype, device=scores.device) - 1 / calls
        return products / products.trace() - centering / (calls - 1)


Trial = Mapping[Place, Sample]


@dataclass(frozen=True, eq=False)
class Statistic:
    places: tuple[Place, ...]
    name: str
    measure: Callable[..., Any]
    """Takes the sample of each place."""
    absolute: float = 0.0
    relative: float = 0.0

    def of(self, trial: Trial) -> float:
        return float(self.measure(*(trial[place] for place in self.places)))

    def margin(self, one: float, other: float) -> float:
        """Returns how far two values may lie apart for innocent reasons."""
        return self.absolute + self.relative * max(abs(one), abs(other))


def statistics_of(
    scales: Mapping[Place, Scale], names: Mapping[Place, str], calls: int, precision: Precision
) -> Iterator[Statistic]:
    """Yields the statistics of each result, and of pairs of like size. `calls` is the number in one trial."""
    least = _LEAST_NARROW if precision.narrow else _LEAST
    for place, scale in scales.items():
        yield from _of_one((place,), scale, calls, least)
    order = sorted(scales, key=lambda place: scales[place].center.numel())
    for position, place in enumerate(order):
        for other in order[position + 1 :][: max(_MOST_PAIRS // len(order), 1)]:
            yield from _of_two((place, other), names[other], calls, least)


def _of_one(at: tuple[Place], scale: Scale, calls: int, least: float) -> Iterator[Statistic]:
    shift = least * scale.spread + scale.rounding
    yield Statistic(at, "its mean", lambda s: s.values.mean(), shift)
    yield Statistic(at, "its root mean square", lambda s: rms(s.values), shift)
    yield Statistic(at, "its distance from eager's mean", lambda s: rms(s.values.mean(0) - scale.center), shift)
    yield Statistic(at, "its smallest value", lambda s: s.values.min(), 0.5 if scale.is_exact else shift)
    yield Statistic(at, "its largest value", lambda s: s.values.max(), 0.5 if scale.is_exact else shift)
    yield Statistic(at, "its share of NaN and infinity", lambda s: s.non_finite, relative=5 * least)
    yield Statistic(at, "its spread from call to call", lambda s: rms(s.spreads), relative=least)
    yield Statistic(at, "the typical spread of one element", _typical_spread, relative=3 * least)
    for dim, size in enumerate(scale.center.shape):
        if size > 1:
            yield from _of_neighbours(at, dim, least)
    if calls >= 4:
        yield Statistic(at, "its skewness", lambda s: s.scores.pow(3).mean(), 5 * least)
        yield Statistic(at, "its mean deviation in standard deviations", lambda s: s.scores.abs().mean(), least)
        if scale.center.numel() > 1:
            yield Statistic(at, "the dependence among its elements", lambda s: s.likeness.square().sum(), 1e-9, 0.2)


def _typical_spread(sample: Sample) -> Any:
    """Returns the geometric mean, in which small elements count as much as large ones."""
    return (sample.spreads + sample.scale.grain).log().mean().exp()


def _of_neighbours(at: tuple[Place], dim: int, least: float) -> Iterator[Statistic]:
    def shifted(tensor: Any) -> float:
        length = tensor.shape[dim + 1] - 1
        return _cosine(tensor.narrow(dim + 1, 0, length), tensor.narrow(dim + 1, 1, length))

    which = f"neighbours along dimension {dim}"
    yield Statistic(at, f"the correlation of {which}", lambda s: shifted(s.scores), 2 * least)
    yield Statistic(at, f"the correlation in size of the noise of {which}", lambda s: shifted(s.sizes), 2 * least)


def _of_two(at: tuple[Place, Place], other: str, calls: int, least: float) -> Iterator[Statistic]:
    def aligned(*tensors: Any) -> float:
        one, two = (tensor.reshape(calls, -1) for tensor in tensors)
        length = min(one.shape[1], two.shape[1])
        return _cosine(one[:, :length], two[:, :length])

    yield Statistic(at, f"its correlation with {other}", lambda a, b: aligned(a.scores, b.scores), 2 * least)
    name = f"the correlation in size of its noise with that of {other}"
    yield Statistic(at, name, lambda a, b: aligned(a.sizes, b.sizes), 2 * least)
    if calls >= 4:  # This one holds however the elements of the two are arranged.
        yield Statistic(at, f"its dependence on {other}", lambda a, b: _cosine(a.likeness, b.likeness), 2 * least)
