"""Compares one compiled call with eager: its results when it returns, and its gradients when its backward runs."""

import math
import weakref
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from msgspec import structs

from torchblame.debug_log import swallowed
from torchblame.model.checks.comparison import (
    Check,
    DifferenceKind,
    Judgement,
    NotCompared,
    Value,
    ValueRole,
)
from torchblame.target.compare.copies import wrappers
from torchblame.target.compare.copies.blocks import UncopyableError
from torchblame.target.compare.copies.heap import release_free_memory
from torchblame.target.compare.copies.snapshots import holds_the_same, is_plain
from torchblame.target.compare.draws.check import compare_draws
from torchblame.target.compare.draws.slope import contradiction
from torchblame.target.compare.judging.judge import shape_can_vary
from torchblame.target.compare.judging.structure import mismatches
from torchblame.target.compare.judging.values import compare_values
from torchblame.target.compare.ledger import CallResult, Ledger, differences_in, has_fault
from torchblame.target.compare.reference.ambient import Ambient, RandomState
from torchblame.target.compare.reference.backward import BackwardHooks, Boundary, Gradients
from torchblame.target.compare.reference.collectives import CommunicationError, Simulation
from torchblame.target.compare.reference.cuda_graphs import has_replayed
from torchblame.target.compare.reference.generators import kept_generators
from torchblame.target.compare.reference.interception import DtypeRecorder
from torchblame.target.compare.replays import compare_replay
from torchblame.target.compare.state import ComparedCall
from torchblame.target.compare.subject import Flat, Inputs, Run, Subject
from torchblame.target.compare.untracked_writes import UntrackedWrites

_MOST_WAITING = 32
"""Calls of one graph that may wait for their backward. Each holds an eager run."""


def begin(ledger: Ledger, subject: Subject, number: int, inputs: Inputs) -> "Comparison | None":
    """Copies the inputs just before the compiled code runs. Returns None if the call cannot be compared."""
    try:
        call = ComparedCall(ledger, subject, number, inputs)
        boundary = None if torch.is_inference_mode_enabled() else Boundary(inputs.tensors)
    except Exception as error:
        swallowed("copying the inputs of a call")
        if isinstance(error, UncopyableError):
            ledger.unsupported(str(error))
            ledger.forward(NotCompared.UNCOPYABLE, subject.name)
        else:
            ledger.forward(ledger.failed(error), subject.name)
        return None
    ledger.keep(call.evidence({}))
    return Comparison(call, inputs.tensors, boundary)


class Comparison:
    """A context to run the compiled code in. Afterwards, pass the leaves of its output to `finish`."""

    def __init__(self, call: ComparedCall, tensors: list[Any], boundary: Boundary | None) -> None:
        self._call, self._tensors, self._boundary = call, tensors, boundary
        self._recording = ExitStack()

    @torch.compiler.disable
    def __enter__(self) -> None:
        if self._call.log:
            self._recording.enter_context(self._call.log.recording())

    @torch.compiler.disable
    def __exit__(self, *_: object) -> None:
        self._recording.close()

    def finish(self, outputs: list[Any]) -> None:
        call = self._call
        outcome = _guarded(_compare, call, Run(outputs, self._tensors), self._boundary)
        call.trim_heap(outcome)
        call.ledger.forward(outcome, call.subject.name)
        call.ledger.keep(call.evidence(None) if call.awaits_backward else None)


def _guarded(compare: Callable[..., CallResult], call: ComparedCall, *args: Any) -> CallResult:
    """Runs a comparison, and turns any error of ours into a reason, so that the program carries on."""
    try:
        # Not around each run, or an op that draws would look as if it did not.
        with kept_generators() if call.subject.runs_others_python else nullcontext():
            return compare(call, *args)
    except CommunicationError:
        return NotCompared.COLLECTIVE
    except Exception as error:
        swallowed("comparing a call")
        return call.ledger.failed(error)


def _note_unreadable(call: ComparedCall, values: list[Any]) -> None:
    """Records it if the comparison of numbers must pass over any of these values."""
    parts = (part for value in values for part in wrappers.parts_of(value).values() if isinstance(part, torch.Tensor))
    if not all(is_plain(part) or part.is_meta or wrappers.is_sparse(part) for part in parts):
        call.ledger.note(Check.EVERY_RESULT, call.subject.name, call.number, NotCompared.UNREADABLE)


def _compare(call: ComparedCall, program: Run, boundary: Boundary | None) -> CallResult:
    if call.log:
        call.log.wait()
    call.snapshot.settle()
    call.subject.may_borrow = True
    program_drew = call.ambient.random.has_moved()
    if changed := call.snapshot.changed():
        return _blame_write(call, changed)
    with call.ambient.again():
        copies = call.snapshot.copies(lend=True)
        with nullcontext() if call.subject.dtypes else DtypeRecorder(call.subject.dtypes):
            eager = Run.on_copies(call.inputs.eager, copies, call.ranks())
        call.drew = call.ambient.random.has_moved()
    twin = call.run(call.inputs.twin) if call.inputs.twin else None
    outcome = _doubt_if_unpaired(
        _compare_results(call, twin or program, eager), [run.ranks for run in (eager, twin) if run]
    )
    if has_fault(outcome):
        return outcome
    if twin and call.inputs.compiled and not isinstance(outcome, NotCompared) and has_replayed():
        replay = _guarded(compare_replay, call, call.inputs.compiled, program, _values(call, eager))
        call.ledger.note(Check.REPLAYS, call.subject.name, call.number, replay)
        if has_fault(outcome := outcome + differences_in(replay)):
            return outcome
    draws_its_own = call.drew and (twin or outcome is NotCompared.RANDOM or not program_drew)
    if draws_its_own and call.inputs.compiled and call.number >= call.subject.draws_due:
        call.subject.draws_due = math.inf
        agreeing_twin = None if isinstance(outcome, NotCompared) else call.inputs.twin
        draws = _guarded(_compare_draws, call, call.inputs.compiled, agreeing_twin, _values(call, eager))
        call.ledger.note(Check.DRAWS, call.subject.name, call.number, draws)
        if unlike := differences_in(draws):
            return [*differences_in(outcome), *unlike]
    if boundary and not isinstance(outcome, NotCompared) and len(program.outputs) == len(eager.outputs):
        _await_backward(call, program, boundary, eager, twin)
    return outcome


def _blame_write(call: ComparedCall, changed: list[int]) -> CallResult:
    """Judges a call that wrote to borrowed inputs. That is a fault if eager leaves them alone."""
    call.subject.read_only -= set(changed)
    with call.ambient.again():
        now, after = call.snapshot.copies(lend=True)[0], call.snapshot.copies()
        Run.on_copies(call.inputs.eager, after, call.ranks())
    if not all(holds_the_same(now[index], after[0][index]) for index in changed):
        return NotCompared.CHANGED
    value = Value(ValueRole.INPUT, call.inputs.names[changed[0]])
    return [call.difference(value, DifferenceKind.VALUES, Judgement.FAULT, detail="eager does not write to it")]


def _values(call: ComparedCall, run: Run) -> list[Value]:
    outputs = [Value(ValueRole.OUTPUT, str(index)) for index in range(len(run.outputs))]
    return [*outputs, *(Value(ValueRole.INPUT, name) for name in call.inputs.names)]


def _compare_draws(call: ComparedCall, compiled: Flat, twin: Flat | None, values: list[Value]) -> CallResult:
    """Compares the compiled code's own random draws with eager's. The twin hides faults in them."""
    found = compare_draws(call, compiled, twin, values)
    if found is None:  # They may show on other inputs, as when this call is a warm-up on zeros.
        call.subject.draws_due = 2 * call.number
    return found or []


def _compare_results(call: ComparedCall, compiled: Run, eager: Run) -> CallResult:
    values, found = _values(call, eager), []
    for mismatch in mismatches(compiled, eager, values):
        doubtful = mismatch.lost_alias and call.subject.may_view_or_copy
        if mismatch.aspect is DifferenceKind.SHAPE and mismatch.index is not None:
            if call.drew and not call.same_draws():
                return NotCompared.RANDOM
            evaluate = partial(call.results_of, call.inputs.eager, places=[mismatch.index])
            doubtful = shape_can_vary(evaluate, call.ambient.devices)
        judgement = Judgement.UNDECIDED if doubtful else Judgement.FAULT
        found.append(call.difference(mismatch.value, mismatch.aspect, judgement, detail=mismatch.detail))
        if not doubtful:
            return found
    _note_unreadable(call, compiled.outputs)
    judged = compare_values(call, values, compiled.results, eager.results, call.results_of)
    return judged if isinstance(judged, NotCompared) else found + judged


def _await_backward(call: ComparedCall, program: Run, boundary: Boundary, eager: Run, twin: Run | None) -> None:
    """Hooks the program's autograd graph, so that the gradients are compared when its backward runs."""
    untracked_writes = UntrackedWrites(program.inputs, eager.inputs)
    report = partial(call.ledger.backward, call.subject.name, call.number)

    def listener(incoming: Gradients, left: Gradients) -> None:
        if not call.ledger.fault:
            call.ledger.keep(call.evidence(incoming))
            outcome = _guarded(_compare_gradients, call, incoming, left)
            call.waiting.clear()
            call.trim_heap(outcome)
            report(NotCompared.CHANGED if untracked_writes.happened and has_fault(outcome) else outcome)
            call.ledger.keep(None)

    hooks = BackwardHooks(listener, report, untracked_writes.look, call.log)
    if hooks.attach(boundary, program.results):
        call.ledger.await_backward(call.subject.name)
    if hooks.waiting:
        call.awaits_backward, call.waiting = True, [twin, eager] if twin else [eager]
        waiting = call.subject.waiting
        waiting.append(weakref.ref(hooks))
        if len(waiting) > _MOST_WAITING and (oldest := waiting.popleft()()) and oldest.waiting:
            oldest.abandon(NotCompared.BACKLOG)


def _compare_gradients(call: ComparedCall, incoming: Gradients, left: Gradients) -> CallResult:
    if changed := call.snapshot.changed():
        call.subject.read_only -= set(changed)
        return NotCompared.CHANGED
    if any(wrappers.is_redistributed(each, call.waiting[-1].results[i]) for i, each in incoming.items()):
        return NotCompared.COLLECTIVE
    if call.log:
        call.log.wait()
    wanted, actual, ranks = list(left), list(left.values()), [run.ranks for run in call.waiting]
    left.clear()
    ambient = Ambient.now(call.ambient.devices)
    with ambient.again():
        if call.inputs.twin:
            actual.clear()
            actual = call.waiting.pop(0).gradients(incoming, wanted)
        before = RandomState.of(ambient.devices)
        expected = call.waiting.pop().gradients(incoming, wanted)
        if before.has_moved():  # The program's backward has drawn by now, from a state that nobody saw.
            return NotCompared.RANDOM
    _note_unreadable(call, actual)

    def gradients_of(function: Flat, mode: Any, places: list[int]) -> list[Any]:
        # Asking for fewer gradients would leave out collectives, which are matched by their order.
        asked = wanted if call.log else [wanted[place] for place in dict.fromkeys(places)]
        run = call.run(function, mode)
        with ambient.again(), mode:
            found = dict(zip(asked, run.gradients(incoming, asked), strict=True))
        return [found[wanted[place]] for place in places]

    values = [Value(ValueRole.GRADIENT, call.inputs.names[index]) for index in wanted]
    outcome = _doubt_if_unpaired(compare_values(call, values, actual, expected, gradients_of), ranks)
    if call.inputs.twin and values and not (call.subject.slopes_compared or has_fault(outcome)):
        call.subject.slopes_compared = True
        slopes = _guarded(_compare_slopes, call, incoming, wanted, ambient, values[0])
        call.ledger.note(Check.SLOPES, call.subject.name, call.number, slopes)
        if has_fault(slopes):
            return [*differences_in(outcome), *differences_in(slopes)]
    return outcome


def _compare_slopes(
    call: ComparedCall, incoming: Gradients, wanted: list[int], ambient: Ambient, value: Value
) -> CallResult:
    """Checks gradients by finite differences. The program's backward is compiled by now, so this cannot affect it."""
    # A step would move this rank alone, whereas the gradients tell of all ranks.
    if call.inputs.compiled is None or call.subject.communicates or call.snapshot.has_parts:
        return NotCompared.NO_SLOPE

    def shifted(function: Flat, seed: int, shifts: dict[int, tuple[Any, float]]) -> Run:
        if call.snapshot.is_large:
            release_free_memory()
        with call.ambient.again():
            call.ambient.random.seed(seed)
            copies = call.snapshot.copies()
            for index, (direction, factor) in shifts.items():
                copies[0][index].data.add_(direction, alpha=factor)
            return Run.on_copies(function, copies)

    mine, theirs = partial(shifted, call.inputs.compiled), partial(shifted, call.inputs.eager)
    with ambient.again():
        for step in (2e-2,) if call.precision.narrow else (1e-3, 2e-5):  # A large model bends within the first.
            if not isinstance(found := contradiction(mine, theirs, incoming, wanted, step), NotCompared):
                break
    if isinstance(found, NotCompared):
        return found
    return [call.difference(value, DifferenceKind.SLOPE, Judgement.FAULT, detail=found)] if found else []


def _doubt_if_unpaired(outcome: CallResult, simulations: list[Simulation | None]) -> CallResult:
    """Turns faults into undecided differences if our collectives may have been paired wrongly with the program's."""
    if not (has_fault(outcome) and any(each.matching.is_doubtful for each in simulations if each)):
        return outcome
    detail = "its collectives could not be paired with eager's"
    undecided = partial(structs.replace, judgement=Judgement.UNDECIDED, detail=detail)
    return [undecided(each) if each.judgement is Judgement.FAULT else each for each in differences_in(outcome)]
