"""The evidence about one value that differs from eager's, and what follows from it."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from torchblame.model.checks.comparison import DifferenceKind, Judgement, Value
from torchblame.model.checks.tolerances import SINGLE, Precision
from torchblame.target.compare.copies.chunks import CHUNK
from torchblame.target.compare.judging.discrepancy import Allowance, Discrepancy
from torchblame.target.compare.judging.distance import (
    Gap,
    Magnitude,
    gap,
    measurable,
    numbers,
    share_unequal,
    size_of,
    size_of_difference,
)

_EAGER = Allowance(overall=4, peak=4, element=24, surroundings=16)
_NUDGED = Allowance(overall=3, peak=3, element=24, surroundings=12)
_NARROW_ELEMENT = 8
"""In narrow dtypes generated kernels round less often than eager, and there are few digits to spare."""
_FLIPPED = Allowance(overall=1.25, peak=2, element=30)
"""Such a run flips every close call, and compiled code only some."""
_DOUBTFUL = 0.1
"""If both eager and compiled code are further than this from float64, the reference may be what is wrong."""
ALL_NOISE = 0.5
"""A value with this much error has no digit left to compare."""
_BEYOND_DOUBT = 10
"""A difference of this many times what is allowed is not a matter of luck."""


@dataclass(eq=False)
class Suspect:
    """A value that differs from eager. Judging it drops its tensors, so that their memory is free for the next."""

    value: Value
    index: int
    actual: Any
    expected: Any
    gap: Gap
    tolerated: bool = False
    """Whether it needs no judging: the user allows it, it lies in last digits, or it is usual for this value."""
    missing: bool = False
    part: str = ""
    """Where in a wrapper subclass these numbers lie."""


@dataclass(frozen=True)
class Ruling:
    judgement: Judgement
    aspect: DifferenceKind = DifferenceKind.VALUES
    compiled_error: float | None = None
    eager_error: float | None = None
    detail: str = ""
    close_call: bool = False
    all_noise: bool = False


class Case:
    """It has a ruling as soon as something innocent explains the difference."""

    discrepancy: Discrepancy

    def __init__(self, suspect: Suspect, precision: Precision) -> None:
        self.suspect, self.precision = suspect, precision
        self.ruling: Ruling | None = None
        self.shape, self.floats = suspect.expected.shape, suspect.expected.is_floating_point()
        self.zeros = suspect.expected.new_zeros(()).expand(self.shape)
        self.scale = size_of(suspect.expected, measurable(suspect.actual, suspect.expected)) if self.floats else None
        self.exact: Any = None
        self.centre: Any = None
        """What the nudged runs are measured from: float64 if either result is close to it, and else eager."""
        self.compiled_error: float | None = None
        self.eager_error: float | None = None
        self.unsteady = False
        self.noise = 0.0
        """The largest relative movement of a nudged run."""

    def compare_rerun(self, value: Any) -> None:
        again, expected = self._numbers(value), self.suspect.expected
        if again.shape != self.shape:
            self.unsteady = True
        elif not self.suspect.gap.non_finite:
            apart = gap(again, expected).relative
            self.unsteady = apart > (self.precision.tolerance if self.floats else 0) and (
                self.suspect.gap.relative <= _EAGER.overall * apart
            )

    def is_finer(self, value: Any) -> bool:
        """Whether a run in float32 can be the reference. It cannot for a value that eager computes in float32 too."""
        return not self.floats or gap(self._numbers(value), self.suspect.expected).relative > SINGLE.tolerance

    def measure_from_eager(self) -> None:
        """Begins without a float64 reference."""
        actual, self.centre = self.suspect.actual, self.suspect.expected
        self.discrepancy = Discrepancy(actual, self.centre, self.centre, labels=False)
        self._settle_if_explained()

    def measure_from_float64(self, value: Any, *, ranked: bool) -> None:
        """`ranked` says whether the call finds positions by rank, which its wide integers may then be."""
        actual, expected, exact = self.suspect.actual, self.suspect.expected, self._numbers(value)
        if exact.shape != self.shape:
            raise ValueError("the result has another shape in float64")
        self.compiled_error, self.eager_error = _errors(actual, expected, exact)
        labels = ranked and not self.floats and expected.element_size() >= 4
        self.discrepancy = Discrepancy(actual, expected, exact, labels=labels)
        trusted = min(self.eager_error, self.compiled_error) <= _DOUBTFUL or not self.floats
        if trusted:
            self.discrepancy.weigh(expected, exact, self._fitted(_EAGER))
        is_large = self.floats and expected.element_size() <= 4 and exact.numel() > CHUNK
        self.exact = exact.float() if is_large and size_of(exact).peak < torch.finfo(torch.float32).max else exact
        self.centre = self.exact if trusted else expected
        self.suspect.expected = None
        self._settle_if_explained()

    def weigh_nudged(self, value: Any) -> None:
        if (trial := self._trial(value)) is not None:
            self.discrepancy.note_instability(trial, self.centre)
            moved = self.discrepancy.weigh(trial, self.centre, self._fitted(_NUDGED))
            if self.scale is not None:
                self.noise = max(self.noise, moved.rms / self.scale.rms if self.scale.rms else 0.0)
            self._settle_if_explained()

    def weigh_flipped(self, value: Any, *, cascades: bool) -> None:
        if self.exact is not None and (trial := self._trial(value)) is not None:
            self.discrepancy.note_instability(trial, self.exact)
            self.discrepancy.weigh(trial, self.exact, _FLIPPED, sudden=True)
            if cascades:
                self.discrepancy.spread(trial, self.exact, _FLIPPED)
            self._settle_if_explained("a tie or a threshold falls the other way", close_call=True)

    @property
    def is_gross(self) -> bool:
        """Whether the difference as a whole is so far beyond the runs so far that no other could explain it."""
        return self.discrepancy.overall > _BEYOND_DOUBT

    def conclude(self, no_reference: str, *, may_jump: bool) -> Ruling:
        """Rules on a difference that no run has explained. `no_reference` says why float64 failed, if it did."""
        if self.ruling:
            return self.ruling
        found, size = self.discrepancy, self.shape.numel()
        if found.is_unstable:
            return self.settle(Judgement.UNDECIDED, "it is unstable, or depends on uninitialised memory")
        if no_reference and (not self.is_gross or (may_jump and 2 * found.count() < size)):
            return self.settle(Judgement.UNDECIDED, f"there is no float64 reference: {no_reference}")
        if found.misplaced:
            return self.settle(Judgement.FAULT, f"{found.misplaced} of {size} elements")
        if self.unsteady:
            return self.settle(Judgement.UNDECIDED, "eager gives another result each time")
        if (self.noise >= ALL_NOISE and not self.is_gross) or self._may_be_as_eager():
            return self.settle(Judgement.UNDECIDED, "eager is itself far from float64")
        return self.settle(Judgement.FAULT, self._example())

    def _may_be_as_eager(self) -> bool:
        """Whether the whole difference is within eager's own distance from a reference that was not trusted."""
        if self.exact is None or self.centre is self.exact:
            return False
        self.discrepancy.weigh(self.centre, self.exact, self._fitted(_EAGER))
        return self.discrepancy.is_explained

    def _example(self) -> str:
        """Names the worst element, if the figures for the whole value look like rounding."""
        if not self.discrepancy.count() or self.suspect.gap.relative > self.precision.without_reference:
            return ""
        at, count = self.discrepancy.worst(), self.discrepancy.count()
        values = f"{self.suspect.actual[at].item():.9g} for {self.centre[at].item():.9g}"
        return f"{count} of {self.shape.numel()} elements, such as {values}" + (f" at {list(at)}" if at else "")

    def _fitted(self, allowance: Allowance) -> Allowance:
        return replace(allowance, element=_NARROW_ELEMENT) if self.precision.narrow else allowance

    def _trial(self, value: Any) -> Any:
        """Returns the numbers of a run that are still to be weighed, or None."""
        if self.ruling:
            return None
        if (trial := self._numbers(value)).shape == self.shape:
            return trial
        self.settle(Judgement.UNDECIDED, "its shape depends on rounding")
        return None

    def _numbers(self, value: Any) -> Any:
        return self.zeros if value is None else numbers(value).to(self.zeros.device)

    def _settle_if_explained(self, detail: str = "", *, close_call: bool = False) -> None:
        if not self.discrepancy.is_explained:
            return
        if self.unsteady and self.noise:  # A nudged run differs from eager for that reason too.
            self.settle(Judgement.UNDECIDED, "eager gives another result each time")
        else:
            self.settle(Judgement.ROUNDING, detail, close_call=close_call)

    def settle(self, judgement: Judgement, detail: str = "", *, close_call: bool = False) -> Ruling:
        misplaced = bool(self.discrepancy.misplaced)
        aspect = DifferenceKind.NON_FINITE if misplaced else DifferenceKind.VALUES
        if self.suspect.missing:
            aspect = DifferenceKind.MISSING_GRADIENT
        compiled, eager = (None, None) if misplaced else (self.compiled_error, self.eager_error)
        all_noise = max(self.noise, self.eager_error or 0.0) >= ALL_NOISE
        self.ruling = Ruling(judgement, aspect, compiled, eager, detail, close_call, all_noise)
        self.exact = self.centre = None
        del self.discrepancy
        return self.ruling


def _errors(actual: Any, expected: Any, exact: Any) -> tuple[float, float]:
    """Returns the errors of compiled code and of eager, relative to the scale. For integers, the shares that differ."""
    if not expected.is_floating_point():
        return share_unequal(actual, exact), share_unequal(expected, exact)
    kept = measurable(actual, expected, exact)
    scale: Magnitude = max(size_of(exact, kept), size_of(expected, kept), key=lambda size: size.rms)
    compiled, eager = (size_of_difference(each, exact, kept).relative_to(scale) for each in (actual, expected))
    return compiled, eager
