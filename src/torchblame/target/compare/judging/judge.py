"""Fault or rounding? A value is faulty if it is much further from float64 than anything that rounding could explain."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from torchblame.debug_log import swallowed
from torchblame.model.checks.comparison import DifferenceKind, Judgement, Value
from torchblame.model.checks.tolerances import Precision
from torchblame.target.compare.copies.chunks import CHUNK
from torchblame.target.compare.judging.distance import (
    Gap,
    Magnitude,
    kinds,
    measurable,
    numbers,
    pieces,
    same_kinds,
    share_unequal,
    size_of,
    size_of_difference,
)
from torchblame.target.compare.trials.float64 import FlippedCloseCalls, Float64, Rounding
from torchblame.target.compare.trials.recording import Recording

_FACTOR = 5
"""How many times the error of eager, or of any trial, compiled code may have."""
_ROUNDING_TRIALS = 6
"""A scalar's error is small by luck now and then, but not in so many trials."""
_DOUBTFUL = 0.1
"""If eager is further than this from float64, the reference may be what is wrong."""
ALL_NOISE = 0.5
"""A value with this much error has no digit left to compare."""

Evaluate = Callable[[Any], list[Any]]
"""Runs the call again under a mode, and gives the values under suspicion."""


@dataclass(eq=False)
class Suspect:
    """A value that differs from eager. Judging it drops its tensors, so that their memory is free for the next."""

    value: Value
    index: int
    actual: Any
    expected: Any
    gap: Gap
    tolerated: bool = False
    """Whether it is within tolerance, so that the float64 run only adds figures."""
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


def judge(suspects: list[Suspect], evaluate: Evaluate, devices: frozenset[Any], precision: Precision) -> list[Ruling]:
    """Decides for each suspect whether it is a fault, by rerunning the call eagerly, in float64 and with noise."""
    recording = Recording(devices)
    try:
        cases = [_Case(suspect) for suspect in suspects]
        _hand_out(cases, _Case.compare_rerun, evaluate(recording))
        _hand_out(cases, _Case.compare_exact, evaluate(Float64(recording)))
    except Exception as error:
        swallowed("running in float64")
        return [_undecided(suspect, "there is no float64 reference", error) for suspect in suspects]
    for trial in _trials(recording, precision):
        if all(case.verdict for case in cases):
            break
        try:
            _hand_out(cases, partial(_Case.consider, close_call=isinstance(trial, FlippedCloseCalls)), evaluate(trial))
        except Exception as error:
            swallowed("imitating rounding")
            return [case.verdict or _undecided(case.suspect, "a trial of rounding failed", error) for case in cases]
    return [case.verdict or case.conclude() for case in cases]


def _hand_out(cases: list["_Case"], take: Callable[["_Case", Any], None], values: list[Any]) -> None:
    """Passes each case its value, and empties `values` on the way so that each is freed before the next is used."""
    for case in cases:
        take(case, values.pop(0))


def shape_can_vary(evaluate: Evaluate, devices: frozenset[Any]) -> bool:
    """Whether the shape of the one evaluated result depends on rounding, as that of `x[x > limit]` may."""
    recording = Recording(devices)
    modes = recording, Float64(recording), FlippedCloseCalls(recording, 1), FlippedCloseCalls(recording, -1)
    shapes = set()
    for mode in modes:
        try:
            shapes.add(evaluate(mode)[0].shape)
        except Exception:
            swallowed("looking for a shape that depends on rounding")
            return bool(recording.operands or recording.margins)
    return len(shapes) > 1


def _trials(recording: Recording, precision: Precision) -> Iterator[Float64]:
    for seed in range(_ROUNDING_TRIALS):
        yield Rounding(recording, precision.bits, seed)
        if seed == 0 and recording.margins:
            yield from (FlippedCloseCalls(recording, 1), FlippedCloseCalls(recording, -1))


def _undecided(suspect: Suspect, what: str, error: Exception) -> Ruling:
    if suspect.tolerated:
        return Ruling(Judgement.ROUNDING)
    reason = str(error).partition("\n")[0] or type(error).__name__
    aspect = DifferenceKind.NON_FINITE if suspect.gap.non_finite else DifferenceKind.VALUES
    return Ruling(Judgement.UNDECIDED, aspect, detail=f"{what}: {reason}")


class _Case:
    """The evidence about one value. It has a verdict as soon as something innocent explains the difference."""

    def __init__(self, suspect: Suspect) -> None:
        self.suspect = suspect
        self.verdict: Ruling | None = None
        self.shape, self.floats = suspect.expected.shape, suspect.expected.is_floating_point()
        self.zeros = suspect.expected.new_zeros(()).expand(self.shape)
        self.exact: Any = None
        self.kept: Any = None
        self.scale = Magnitude(0.0, 0.0)
        self.unsteadiness: Magnitude | float | None = None
        """How far a second eager run lies from the first. None if it has another shape."""
        self.misplaced = 0
        self.compiled_error = self.eager_error = self.noise = 0.0

    def compare_rerun(self, value: Any) -> None:
        again, actual, expected = self._numbers(value), self.suspect.actual, self.suspect.expected
        if again.shape == self.shape:
            self.unsteadiness = self._apart(again, expected, measurable(actual, expected) if self.floats else None)

    def compare_exact(self, value: Any) -> None:
        suspect, exact = self.suspect, self._numbers(value)
        if exact.shape != self.shape:
            raise ValueError("the result has another shape in float64")
        narrow = suspect.expected.element_size() <= 4
        self._measure(suspect.actual, suspect.expected, exact)
        suspect.actual = suspect.expected = None
        if suspect.tolerated or self._within(self.eager_error if self.eager_error <= _DOUBTFUL else 0.0):
            self._settle(Judgement.ROUNDING)
        elif not self.misplaced and self.compiled_error <= self.eager_error / 2:
            self._settle(Judgement.ROUNDING, "compiled is the more accurate")
        elif not self.misplaced and (self.unsteadiness is None or self._within(self._relative(self.unsteadiness))):
            self._settle(Judgement.UNDECIDED, "eager gives another result each time")
        else:
            # The trials round to far fewer bits than float32 has.
            halved = self.floats and narrow and exact.numel() > CHUNK and 1e-30 < self.scale.rms < 1e30
            self.exact = exact.float() if halved and self.kept is None else exact

    def _measure(self, actual: Any, expected: Any, exact: Any) -> None:
        if self.floats:
            self.kept = measurable(actual, expected, exact)
            self.scale = max(size_of(exact, self.kept), size_of(expected, self.kept), key=lambda size: size.rms)
        if self.kept is not None:
            self.misplaced = sum(_count_wrong_non_finite(*each) for each in pieces(actual, expected, exact))
        errors = (self._relative(self._apart(each, exact, self.kept)) for each in (actual, expected))
        self.compiled_error, self.eager_error = errors

    def consider(self, value: Any, *, close_call: bool) -> None:
        if self.verdict:
            return
        trial = self._numbers(value)
        error = self._relative(self._apart(trial, self.exact, self.kept)) if trial.shape == self.shape else None
        all_finite = self.kept is None and error != math.inf
        if error is None or not (all_finite or same_kinds(trial, self.exact)):
            self._settle(Judgement.UNDECIDED, "it is unstable, or depends on uninitialised memory")
            return
        self.noise = max(self.noise, error)
        if self._within(self.noise):
            detail = "a tie or a threshold falls the other way" if close_call else ""
            self._settle(Judgement.ROUNDING, detail, close_call=close_call)

    def conclude(self) -> Ruling:
        if self.misplaced:
            return self._settle(Judgement.FAULT, f"{self.misplaced} of {self.shape.numel()} elements")
        if self._within(self.eager_error) or max(self.eager_error, self.noise) >= ALL_NOISE:
            return self._settle(Judgement.UNDECIDED, "eager is itself far from float64")
        return self._settle(Judgement.FAULT)

    def _within(self, noise: float) -> bool:
        return not self.misplaced and self.compiled_error <= _FACTOR * noise

    def _numbers(self, value: Any) -> Any:
        return self.zeros if value is None else numbers(value)

    def _apart(self, one: Any, other: Any, kept: Any) -> Magnitude | float:
        return size_of_difference(one, other, kept) if self.floats else share_unequal(one, other)

    def _relative(self, apart: Magnitude | float) -> float:
        error = apart.relative_to(self.scale) if isinstance(apart, Magnitude) else apart
        return math.inf if math.isnan(error) else error

    def _settle(self, judgement: Judgement, detail: str = "", *, close_call: bool = False) -> Ruling:
        aspect = DifferenceKind.NON_FINITE if self.misplaced else DifferenceKind.VALUES
        if self.suspect.missing:
            aspect = DifferenceKind.MISSING_GRADIENT
        compiled, eager = (None, None) if self.misplaced else (self.compiled_error, self.eager_error)
        self.verdict = Ruling(judgement, aspect, compiled, eager, detail, close_call)
        self.exact = self.kept = None
        return self.verdict


def _count_wrong_non_finite(actual: Any, expected: Any, exact: Any) -> int:
    """Counts wrong NaNs and infinities. Where eager itself overflows, or nearly, either answer will do."""
    sound = (kinds(expected) == kinds(exact)) & ~(expected.isfinite() & _near_overflow(expected))
    return int((sound & (kinds(actual) != kinds(expected))).sum())


def _near_overflow(tensor: Any) -> Any:
    """Marks the elements near their dtype's limit, or that of float16, since halves are float32 by now."""
    size, half = tensor.abs(), torch.finfo(torch.float16).max
    return (size > torch.finfo(tensor.dtype).max / 2) | ((size > 0.99 * half) & (size <= half))
