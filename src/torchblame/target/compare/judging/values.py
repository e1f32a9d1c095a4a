"""Compares the numbers of results or gradients, and has those that differ judged."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import compress
from typing import Any

import torch

from torchblame.model.checks.comparison import Difference, DifferenceKind, Judgement, NotCompared, Value, ValueRole
from torchblame.target.compare.copies import wrappers
from torchblame.target.compare.copies.snapshots import is_plain, same_bits
from torchblame.target.compare.copies.widening import materialized
from torchblame.target.compare.judging.case import Ruling, Suspect
from torchblame.target.compare.judging.distance import gap, numbers
from torchblame.target.compare.judging.judge import Arithmetic, judge, plainly_rounding
from torchblame.target.compare.ledger import CallResult
from torchblame.target.compare.reference.generators import draws_in_python, kept_generators
from torchblame.target.compare.state import ComparedCall
from torchblame.target.compare.subject import Flat
from torchblame.target.compare.trials.recording import Reseeding

_FIRST_BATCH = 16 << 20
"""Bytes of values that are judged together at first. Later batches grow to a quarter of the inputs."""

Rerun = Callable[[Flat, Any, list[int]], list[Any]]
"""Runs a function afresh under a mode, and gives those of the compared values that have these places."""


def compare_values(
    call: ComparedCall, values: list[Value], actuals: list[Any], expecteds: list[Any], rerun: Rerun
) -> CallResult:
    """Returns the judged differences. Empties both lists, so that the rest is freed before the float64 run."""
    suspects, unalike = _sift(call, values, actuals, expecteds)
    judged = _judge(call, suspects, rerun)
    return judged if isinstance(judged, NotCompared) else judged + unalike


def _sift(
    call: ComparedCall, values: list[Value], actuals: list[Any], expecteds: list[Any]
) -> tuple[list[Suspect], list[Difference]]:
    """Returns the values to judge, and undecided differences for those that are wrapped differently."""
    differing, unalike = [], []
    for index, (value, actual, expected) in enumerate(zip(values, actuals, expecteds, strict=True)):
        if value.role is ValueRole.INPUT and same_bits(actual, expected):
            continue
        paths = list(wrappers.parts_of(actual if expected is None else expected))
        found = [suspect for path in paths if (suspect := _suspect(call, index, value, path, actual, expected))]
        if actual is None or expected is None or wrappers.arranged_alike(actual, expected):
            differing += found
        elif _shapes(actual) != _shapes(expected) or not all(s.tolerated or _is_slight(call, s) for s in found):
            names = [wrappers.type_name(wrappers.awaited(each)) for each in (actual, expected)]
            detail = f"compiled {names[0]} and eager {names[1]} keep their numbers in different ways"
            unalike.append(call.difference(value, DifferenceKind.VALUES, Judgement.UNDECIDED, detail=detail))
    actuals.clear()
    expecteds.clear()
    suspects = [suspect for suspect in differing if not suspect.tolerated]
    if not suspects and differing:
        largest = max(differing, key=lambda suspect: suspect.gap.relative)
        suspects = [largest] if largest.gap.relative > 2 * call.ledger.worst_distance else []
    return suspects, unalike


def _judge(call: ComparedCall, suspects: list[Suspect], rerun: Rerun) -> CallResult:
    """Judges the suspects in batches, the slight ones last, and stops after the first batch with a fault."""
    if all(suspect.tolerated for suspect in suspects):
        return [_conclude(call, suspect, Ruling(Judgement.ROUNDING)) for suspect in suspects]
    if call.drew and not call.same_draws():
        return NotCompared.RANDOM
    judged: list[tuple[Suspect, Ruling]] = []
    for batch, rulings in _rulings(call, suspects, rerun):
        judged += zip(batch, rulings, strict=True)
        if any(ruling.judgement is Judgement.FAULT for ruling in rulings):
            break
    _drop_tensors(suspects)
    faulty = [suspect for suspect, verdict in judged if verdict.judgement is Judgement.FAULT]
    if faulty and call.drew and not _differs_in_any_order(call, faulty[0], rerun):
        call.subject.streams_differ = True
        return NotCompared.RANDOM
    may_be_chance = faulty and call.subject.runs_others_python and draws_in_python(lambda: call.run(call.inputs.eager))
    if may_be_chance and not _differs_in_any_order(call, faulty[0], rerun):
        return NotCompared.RANDOM
    return [_conclude(call, suspect, verdict) for suspect, verdict in judged]


def _rulings(call: ComparedCall, suspects: list[Suspect], rerun: Rerun) -> Iterator[tuple[list[Suspect], list[Ruling]]]:
    arithmetic = Arithmetic(call.ambient.devices, call.precision, call.products, call.subject.scalars)

    def evaluate(batch: list[Suspect], mode: Any) -> list[Any]:
        results = rerun(call.inputs.eager, mode, [suspect.index for suspect in batch])
        return [materialized(_part(result, suspect.part)) for suspect, result in zip(batch, results, strict=True)]

    def in_full(chosen: list[Suspect]) -> Iterator[tuple[list[Suspect], list[Ruling]]]:
        for batch in _batches(chosen, _FIRST_BATCH, call.snapshot.nbytes // 4):
            yield batch, judge(batch, partial(evaluate, batch), arithmetic)
            _drop_tensors(batch)

    if known := _known_fault(call, suspects):
        yield [known[0]], [known[1]]
    slight = [suspect for suspect in suspects if _is_slight(call, suspect)]
    yield from in_full([suspect for suspect in suspects if suspect not in slight])
    half = max(call.snapshot.nbytes // 2, _FIRST_BATCH)
    for batch in _batches(slight, half, half):
        cleared = list(compress(batch, plainly_rounding(batch, partial(evaluate, batch), arithmetic)))
        _drop_tensors(cleared)
        yield cleared, [Ruling(Judgement.ROUNDING)] * len(cleared)
        yield from in_full([suspect for suspect in batch if suspect not in cleared])


def _is_slight(call: ComparedCall, suspect: Suspect) -> bool:
    """Whether the difference is so small beside the whole value that it is most likely rounding."""
    is_small = suspect.gap.relative <= call.precision.tolerance and not suspect.gap.non_finite
    return bool(is_small and suspect.expected.is_floating_point())


def _drop_tensors(suspects: list[Suspect]) -> None:
    for suspect in suspects:
        suspect.actual = suspect.expected = None


def _known_fault(call: ComparedCall, suspects: list[Suspect]) -> tuple[Suspect, Ruling] | None:
    """Finds a suspect that matches the fault already known for these inputs, and returns it with that ruling."""
    known = call.ledger.known_fault
    if known is None or known.distance is None:
        return None
    for suspect in suspects:
        if suspect.value == known.value and math.isclose(
            suspect.gap.relative, known.distance, rel_tol=1e-3 if _is_slight(call, suspect) else 0.02
        ):
            return suspect, Ruling(Judgement.FAULT, known.aspect, known.compiled_error, known.eager_error)
    return None


def _conclude(call: ComparedCall, suspect: Suspect, verdict: Ruling) -> Difference:
    if verdict.judgement is Judgement.ROUNDING and suspect.gap.relative <= call.precision.without_reference:
        call.ledger.note_usual_rounding(suspect.gap.relative)
    if verdict.judgement is Judgement.ROUNDING and not suspect.tolerated:
        all_noise = verdict.all_noise and suspect.value.role is ValueRole.GRADIENT
        lasting = call.precision.narrow or all_noise or suspect.gap.relative <= call.precision.tolerance
        if lasting and not verdict.close_call:
            call.subject.noise.expect(suspect.value, suspect.gap)
        else:
            call.subject.noise.observe(suspect.value, suspect.gap, call.number // call.ledger.options.every)
    return call.difference(
        suspect.value,
        verdict.aspect,
        verdict.judgement,
        distance=None if verdict.aspect is DifferenceKind.NON_FINITE else suspect.gap.relative,
        compiled_error=verdict.compiled_error,
        eager_error=verdict.eager_error,
        detail=verdict.detail,
    )


def _suspect(call: ComparedCall, index: int, value: Value, part: str, actual: Any, expected: Any) -> Suspect | None:
    actual, expected = _part(actual, part), _part(expected, part)
    for each in (actual, expected):
        if isinstance(each, torch.Tensor) and not (is_plain(each) or wrappers.is_sparse(each)):
            call.ledger.unsupported(wrappers.type_name(each))
            return None
    missing = actual is None
    if value.role is ValueRole.GRADIENT and missing != (expected is None):
        actual, expected = (torch.zeros_like(expected), expected) if missing else (actual, torch.zeros_like(actual))
    if not _comparable(actual, expected) or (value.role is ValueRole.INPUT and same_bits(actual, expected)):
        return None
    actual, expected = numbers(actual), numbers(expected)
    apart = gap(actual, expected)
    if not (apart.absolute or apart.relative or apart.non_finite):
        return None
    options = call.ledger.options
    rtol = max(options.rtol or 0.0, call.ledger.leeway(value, expected.numel()))
    allowed = apart.relative <= rtol or apart.absolute <= (options.atol or 0.0)
    tolerated = allowed or not apart.excess or call.subject.noise.covers(value, apart)
    tolerated = tolerated and not options.strict and expected.is_floating_point() and not apart.non_finite
    return Suspect(value, index, actual, expected, apart, tolerated, missing, part)


def _differs_in_any_order(call: ComparedCall, suspect: Suspect, rerun: Rerun) -> bool:
    """Whether the value still differs when each random op starts from one state. Equal-shaped masks may swap."""
    functions = call.inputs.twin or call.inputs.compiled or call.inputs.eager, call.inputs.eager
    results = []
    for function in functions:
        with kept_generators():
            results += rerun(function, Reseeding(call.ambient.random), [suspect.index])
    again = _suspect(call, suspect.index, suspect.value, suspect.part, *results)
    return again is not None and (again.gap.non_finite or again.gap.relative > suspect.gap.relative / 4)


def _comparable(actual: Any, expected: Any) -> bool:
    if not (isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor)):
        return isinstance(actual, (int, float)) and isinstance(expected, (int, float))
    return bool(actual.shape == expected.shape)


def _part(value: Any, path: str) -> Any:
    return wrappers.parts_of(value).get(path)


def _shapes(value: Any) -> dict[str, Any]:
    return {path: getattr(part, "shape", None) for path, part in wrappers.parts_of(value).items()}


def _batches(suspects: list[Suspect], first: int, most: int) -> Iterator[list[Suspect]]:
    batch: list[Suspect] = []
    size, limit = 0, first
    for suspect in suspects:
        if batch and size + suspect.expected.nbytes > limit:
            yield batch
            batch, size, limit = [], 0, max(min(4 * limit, most), first)
        batch.append(suspect)
        size += suspect.expected.nbytes
    if batch:
        yield batch
