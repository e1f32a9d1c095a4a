"""Fault or rounding? A value is faulty if it is much further from float64 than anything that rounding could explain."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from torchblame.checks.eager.distance import Gap, Precision, Size, kinds, measurable, numbers, share_unequal
from torchblame.compiler.reference.float64 import Float64, Leaning, Rounding
from torchblame.compiler.reference.recording import Recording
from torchblame.model.comparison import Aspect, Judgement, Value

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


@dataclass(frozen=True)
class Suspect:
    value: Value
    index: int
    actual: Any
    expected: Any
    gap: Gap
    tolerated: bool = False
    """It is no fault whatever the reference says, and only its figures are wanted."""
    missing: bool = False
    part: str = ""
    """Where in a wrapper subclass these numbers lie."""


@dataclass(frozen=True)
class Verdict:
    judgement: Judgement
    aspect: Aspect = Aspect.VALUES
    compiled_error: float | None = None
    eager_error: float | None = None
    detail: str = ""
    close_call: bool = False


def judge(suspects: list[Suspect], evaluate: Evaluate, devices: frozenset[Any], precision: Precision) -> list[Verdict]:
    recording = Recording(devices)
    try:
        again = evaluate(recording)
        exact = evaluate(Float64(recording))
        cases = [_Case(*parts) for parts in zip(suspects, again, exact, strict=True)]
    except Exception as error:
        return [_unsettled(suspect, "there is no float64 reference", error) for suspect in suspects]
    for trial in _trials(recording, precision):
        if all(case.verdict for case in cases):
            break
        try:
            for case, value in zip(cases, evaluate(trial), strict=True):
                case.consider(value, close_call=isinstance(trial, Leaning))
        except Exception as error:
            return [case.verdict or _unsettled(case.suspect, "a trial of rounding failed", error) for case in cases]
    return [case.verdict or case.conclude() for case in cases]


def shape_can_vary(index: int, evaluate: Evaluate, devices: frozenset[Any]) -> bool:
    """Whether the shape of a result hangs on a close call, as that of `x[x > limit]` may."""
    recording = Recording(devices)
    modes = recording, Float64(recording), Leaning(recording, 1), Leaning(recording, -1)
    shapes = set()
    for mode in modes:
        try:
            shapes.add(evaluate(mode)[index].shape)
        except Exception:
            return bool(recording.operands or recording.margins)
    return len(shapes) > 1


def _trials(recording: Recording, precision: Precision) -> Iterator[Float64]:
    for seed in range(_ROUNDING_TRIALS):
        yield Rounding(recording, precision.bits, seed)
        if seed == 0:
            yield from (Leaning(recording, 1), Leaning(recording, -1))


def _unsettled(suspect: Suspect, what: str, error: Exception) -> Verdict:
    if suspect.tolerated:
        return Verdict(Judgement.ROUNDING)
    reason = str(error).partition("\n")[0] or type(error).__name__
    aspect = Aspect.NON_FINITE if suspect.gap.non_finite else Aspect.VALUES
    return Verdict(Judgement.UNDECIDED, aspect, detail=f"{what}: {reason}")


class _Case:
    """The evidence about one value. It has a verdict as soon as something innocent explains the difference."""

    def __init__(self, suspect: Suspect, again: Any, exact: Any) -> None:
        self.suspect = suspect
        self.verdict: Verdict | None = None
        actual, expected = suspect.actual, suspect.expected
        self.exact = self._numbers(exact)
        if self.exact.shape != expected.shape:
            raise ValueError("the result has another shape in float64")
        self.misplaced = 0
        if expected.is_floating_point():
            self.kept = measurable(actual, expected) & self.exact.isfinite()
            sizes = Size.of(self.exact[self.kept]), Size.of(expected[self.kept])
            self.scale = max(sizes, key=lambda size: size.rms)
            # Where eager itself overflows, or nearly, either answer will do.
            sound = (kinds(expected) == kinds(self.exact)) & ~(expected.isfinite() & _near_overflow(expected))
            self.misplaced = int((sound & (kinds(actual) != kinds(expected))).sum())
        self.compiled_error, self.eager_error = self._error(actual), self._error(expected)
        self.noise = 0.0
        if suspect.tolerated or self._within(self.eager_error if self.eager_error <= _DOUBTFUL else 0.0):
            self._settle(Judgement.ROUNDING)
        elif not self.misplaced and self.compiled_error <= self.eager_error / 2:
            self._settle(Judgement.ROUNDING, "compiled is the more accurate")
        elif not self.misplaced and self._differs_between_runs(self._numbers(again)):
            self._settle(Judgement.UNDECIDED, "eager gives another result each time")

    def consider(self, value: Any, *, close_call: bool) -> None:
        if self.verdict:
            return
        trial = self._numbers(value)
        if trial.shape != self.exact.shape or (kinds(trial) != kinds(self.exact)).any():
            self._settle(Judgement.UNDECIDED, "it is unstable, or depends on uninitialised memory")
            return
        self.noise = max(self.noise, self._error(trial))
        if self._within(self.noise):
            detail = "a tie or a threshold falls the other way" if close_call else ""
            self._settle(Judgement.ROUNDING, detail, close_call=close_call)

    def conclude(self) -> Verdict:
        if self.misplaced:
            return self._settle(Judgement.FAULT, f"{self.misplaced} of {self.exact.numel()} elements")
        if self._within(self.eager_error) or max(self.eager_error, self.noise) >= ALL_NOISE:
            return self._settle(Judgement.UNDECIDED, "eager is itself far from float64")
        return self._settle(Judgement.FAULT)

    def _within(self, noise: float) -> bool:
        return not self.misplaced and self.compiled_error <= _FACTOR * noise

    def _differs_between_runs(self, again: Any) -> bool:
        expected = self.suspect.expected
        return again.shape != expected.shape or self._within(self._error(again, expected))

    def _numbers(self, value: Any) -> Any:
        return torch.zeros_like(self.suspect.expected) if value is None else numbers(value)

    def _error(self, tensor: Any, against: Any = None) -> float:
        against = self.exact if against is None else against
        if not against.is_floating_point():
            return share_unequal(tensor, against)
        error = Size.of(tensor[self.kept].double() - against[self.kept]).relative_to(self.scale)
        return math.inf if math.isnan(error) else error

    def _settle(self, judgement: Judgement, detail: str = "", *, close_call: bool = False) -> Verdict:
        aspect = Aspect.NON_FINITE if self.misplaced else Aspect.VALUES
        if self.suspect.missing:
            aspect = Aspect.MISSING_GRADIENT
        compiled, eager = (None, None) if self.misplaced else (self.compiled_error, self.eager_error)
        self.verdict = Verdict(judgement, aspect, compiled, eager, detail, close_call)
        return self.verdict


def _near_overflow(tensor: Any) -> Any:
    """Values were widened to float32 by now, so the limit of float16 counts as well."""
    size, half = tensor.abs(), torch.finfo(torch.float16).max
    return (size > torch.finfo(tensor.dtype).max / 2) | ((size > 0.99 * half) & (size <= half))
