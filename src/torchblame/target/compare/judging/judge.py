"""Fault or rounding? Runs the call again in ways that show what rounding can do, until each difference is explained."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torchblame.debug_log import swallowed, swallowing
from torchblame.model.checks.comparison import Judgement
from torchblame.model.checks.tolerances import Precision
from torchblame.target.compare.judging.case import Case, Ruling, Suspect
from torchblame.target.compare.judging.distance import gap, numbers
from torchblame.target.compare.trials import attention
from torchblame.target.compare.trials.economies import FLOAT32, NONE, economies, is_out_of_memory
from torchblame.target.compare.trials.float64 import FlippedCloseCalls, Float64
from torchblame.target.compare.trials.nudging import Nudged
from torchblame.target.compare.trials.recording import Recording

_QUICK, _FEW, _MOST = 2, 4, 12
"""Nudged runs: before float64 is asked, before a gross difference is a fault, and before a slight one is."""
_FULL = 3
"""Further runs that move every inexact value, for elements that are left over when the whole is explained."""
_LARGE, _DISPROPORTION = 0.1, 1e4
_OTHER_FORMULA = 10.0
"""Times the usual nudge. A library may compute the same thing in another way when it is being compiled."""

Trial = Nudged | FlippedCloseCalls
Evaluate = Callable[[Any], list[Any]]
"""Runs the call again under a mode, and gives the values under suspicion."""


@dataclass(frozen=True)
class Arithmetic:
    """What a call computes with."""

    devices: frozenset[Any]
    precision: Precision
    products: float
    """The epsilon at which float32 matrices may be multiplied, if that is coarser than their own."""
    scalars: float = 0.0
    """How far its Python floats may be off, if it is the user's own Python and no graph."""

    def nudged(self, seed: int, *, fully: bool = False) -> Nudged:
        strength = _OTHER_FORMULA if self.scalars and not self.precision.narrow else 1.0
        return Nudged(seed, self.products, strength, fully=fully, scalars=self.scalars)


def plainly_rounding(suspects: list[Suspect], evaluate: Evaluate, arithmetic: Arithmetic) -> list[bool]:
    """Says for each suspect whether a nudged run or two explain it, which is much cheaper than `judge`."""
    cases = [Case(suspect, arithmetic.precision) for suspect in suspects]
    with swallowing("imitating rounding"):
        for case in cases:
            case.measure_from_eager()
        for seed in range(_MOST, _MOST + _QUICK):
            if not all(case.ruling for case in cases):
                _hand_out(cases, Case.weigh_nudged, evaluate(arithmetic.nudged(seed)))
    return [case.ruling is not None and case.ruling.judgement is Judgement.ROUNDING for case in cases]


def judge(suspects: list[Suspect], evaluate: Evaluate, arithmetic: Arithmetic) -> list[Ruling]:
    """Decides for each suspect whether it is a fault."""
    cases, evaluate = [Case(suspect, arithmetic.precision) for suspect in suspects], partial(_evaluate, evaluate)
    recording, no_reference, may_jump = _measure(cases, evaluate, arithmetic)
    failures: dict[type, str] = {}
    for trial in _trials(cases, None if no_reference else recording, arithmetic):
        try:
            _weigh(cases, trial, evaluate(trial))
            failures[type(trial)] = ""
        except Exception as error:  # As when a nudged matrix is no longer positive definite. Others may succeed.
            swallowed("imitating rounding")
            failures.setdefault(type(trial), _reason(error))
        if all(case.ruling for case in cases):
            break
    if reason := next(filter(None, failures.values()), ""):
        detail = f"the trials of rounding failed: {reason}"
        return [case.ruling or case.settle(Judgement.UNDECIDED, detail) for case in cases]
    rulings = [case.conclude(no_reference, may_jump=may_jump) for case in cases]
    if any(map(_is_out_of_proportion, rulings)):
        jumps = _jumps(evaluate, recording, len(cases)) if may_jump else [0.0] * len(cases)
        rulings = list(map(_doubted, rulings, jumps))
    if recording.economy is FLOAT32:  # The errors would be reported as those against float64.
        return [replace(each, compiled_error=None, eager_error=None) for each in rulings]
    return rulings


def _is_out_of_proportion(ruling: Ruling) -> bool:
    """Whether the excuse is far beyond eager's own rounding. An exact result says nothing: its terms may cancel."""
    compiled, eager = ruling.compiled_error or 0.0, ruling.eager_error or 0.0
    is_excused = ruling.judgement is Judgement.ROUNDING and not ruling.close_call
    return is_excused and compiled > _LARGE and 0 < eager * _DISPROPORTION < compiled


def _doubted(ruling: Ruling, jump: float) -> Ruling:
    """Takes back such an excuse, unless close calls make this value `jump` by a part of its error."""
    if _is_out_of_proportion(ruling) and jump * math.sqrt(_DISPROPORTION) < (ruling.compiled_error or 0.0):
        return replace(ruling, judgement=Judgement.UNDECIDED, detail="eager is far closer to float64")
    return ruling


def _jumps(evaluate: Evaluate, recording: Recording, count: int) -> list[float]:
    """Returns how far each value moves when close calls fall the other way. Infinite if that cannot be told."""
    jumps = [0.0] * count
    try:
        exact = list(map(numbers, evaluate(Float64(recording))))
        for direction in (1, -1):
            flipped = map(numbers, evaluate(FlippedCloseCalls(recording, direction)))
            jumps = [max(jump, gap(a, b).relative) for jump, a, b in zip(jumps, flipped, exact, strict=True)]
    except Exception:
        swallowed("flipping close calls")
        return [math.inf] * count
    return jumps


def _evaluate(evaluate: Evaluate, mode: Any) -> list[Any]:
    has_fused_kernels = isinstance(mode, Float64) and (mode.recording.devices or mode.recording.hidden)
    with attention.by_formula() if has_fused_kernels else nullcontext():
        return evaluate(mode)


def _measure(cases: list[Case], evaluate: Evaluate, arithmetic: Arithmetic) -> tuple[Recording, str, bool]:
    """Measures the cases from a reference, or else from eager.

    Returns the recording, why there is no reference, and whether any attempt met an op whose result can jump.
    """
    reason, may_jump = "", False
    for economy in economies(narrow=arithmetic.precision.narrow, accelerated=bool(arithmetic.devices)):
        recording = Recording(arithmetic.devices, economy)
        try:
            _hand_out(cases, Case.compare_rerun, evaluate(recording))
            _measure_from_reference(cases, evaluate(Float64(recording)), recording)
            return recording, "", bool(recording.operands)
        except Exception as error:
            swallowed("running in float64")
            reason, may_jump = reason or _reason(error), may_jump or bool(recording.operands)
            is_partly_measured = any(case.exact is not None or case.ruling for case in cases)
            if is_partly_measured or (economy is NONE and not is_out_of_memory(error)):
                break
    for case in cases:
        if case.exact is None and not case.ruling:
            case.measure_from_eager()
    return recording, reason, may_jump


def _measure_from_reference(cases: list[Case], values: list[Any], recording: Recording) -> None:
    if recording.economy is FLOAT32 and not all(map(Case.is_finer, cases, values)):
        raise ArithmeticError("float32 is no finer than eager")
    _hand_out(cases, partial(Case.measure_from_float64, ranked=recording.ranks), values)


def _trials(cases: list[Case], recording: Recording | None, arithmetic: Arithmetic) -> Iterator[Trial]:
    """Yields modes for as long as another run could change the outcome."""
    for turn in range(_MOST):
        if all(case.ruling or (turn >= _FEW and case.is_gross) for case in cases):
            return
        yield arithmetic.nudged(turn)
        if recording and recording.margins and turn == 0:
            yield from (FlippedCloseCalls(recording, 1), FlippedCloseCalls(recording, -1))
        elif recording and recording.margins and turn >= _FEW - 1:
            yield FlippedCloseCalls(recording, 0, turn)
    for turn in range(_MOST, _MOST + _FULL):
        if any(not case.ruling and case.discrepancy.overall <= 1 for case in cases):
            yield arithmetic.nudged(turn, fully=True)


def _weigh(cases: list[Case], trial: Trial, values: list[Any]) -> None:
    if isinstance(trial, Nudged):
        _hand_out(cases, Case.weigh_nudged, values)
    else:
        _hand_out(cases, partial(Case.weigh_flipped, cascades=trial.cascades), values)


def _hand_out(cases: list[Case], take: Callable[[Case, Any], None], values: list[Any]) -> None:
    """Passes each case its value, and empties `values` on the way so that each is freed before the next is used."""
    for case in cases:
        take(case, values.pop(0))


def _reason(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__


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
