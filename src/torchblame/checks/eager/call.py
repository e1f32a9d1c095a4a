"""One compiled call: copies taken before it, the comparison after it, and that of its gradients later still."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from msgspec import structs

from torchblame.checks.eager.distance import Precision, gap, numbers, precision_of
from torchblame.checks.eager.distribution import first_unlike
from torchblame.checks.eager.evidence import Evidence
from torchblame.checks.eager.judge import ALL_NOISE, Suspect, Verdict, judge, shape_can_vary
from torchblame.checks.eager.ledger import Ledger
from torchblame.checks.eager.slope import contradiction
from torchblame.checks.eager.structure import mismatches
from torchblame.checks.eager.subject import Flat, Inputs, Run, Subject
from torchblame.checks.eager.tampering import Tampering
from torchblame.compiler.reference import wrappers
from torchblame.compiler.reference.ambient import Ambient, accelerators_of
from torchblame.compiler.reference.backward import Boundary, Gradients, Tap
from torchblame.compiler.reference.blocks import UncopyableError
from torchblame.compiler.reference.collectives import CommunicationError, Log, Simulation
from torchblame.compiler.reference.float64 import Float64
from torchblame.compiler.reference.heap import release_free_memory
from torchblame.compiler.reference.interception import Dtypes
from torchblame.compiler.reference.recording import Draws, Reseeding
from torchblame.compiler.reference.reduced import reduced_dtypes
from torchblame.compiler.reference.snapshots import Snapshot, holds_the_same, is_plain, same_bits
from torchblame.compiler.reference.widening import in_full
from torchblame.model.comparison import Aspect, Difference, Judgement, Role, Skip, Value

_MOST_WAITING = 32
"""Calls of one graph that may wait for their backward. Each holds an eager run."""
_FIRST_BATCH = 16 << 20
"""Bytes of values that are judged together at first. Later batches grow to a quarter of the inputs."""

Outcome = Skip | list[Difference]
Rerun = Callable[[Flat, Any, list[int]], list[Any]]
"""Runs a function afresh under a mode, and gives those of the compared values that have these places."""


def begin(ledger: Ledger, subject: Subject, number: int, inputs: Inputs) -> "Comparison | None":
    """To be called just before the compiled code. None if the call cannot be compared."""
    try:
        call = _Call(ledger, subject, number, inputs)
        boundary = None if torch.is_inference_mode_enabled() else Boundary(inputs.tensors)
    except Exception as error:
        if isinstance(error, UncopyableError):
            ledger.unsupported(str(error))
        ledger.forward(Skip.UNCOPYABLE if isinstance(error, UncopyableError) else Skip.FAILED, subject.name)
        return None
    ledger.keep(call.evidence({}))
    return Comparison(call, inputs.tensors, boundary)


class Comparison:
    """A context for the compiled code to run in, after which `finish` is to be given the leaves of its output."""

    def __init__(self, call: "_Call", tensors: list[Any], boundary: Boundary | None) -> None:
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
        outcome = _guarded(call.compare, Run(outputs, self._tensors), self._boundary)
        call.tidy(outcome)
        call.ledger.forward(outcome, call.subject.name)
        call.ledger.keep(call.evidence(None) if call.awaits_backward else None)


def _guarded(compare: Callable[..., Outcome], *args: Any) -> Outcome:
    """Whatever goes wrong on our side, the program carries on."""
    try:
        return compare(*args)
    except CommunicationError:
        return Skip.COLLECTIVE
    except Exception:
        return Skip.FAILED


class _Call:
    """It holds none of the program's tensors, since the program's autograd graph holds it."""

    def __init__(self, ledger: Ledger, subject: Subject, number: int, inputs: Inputs) -> None:
        self.ledger, self.subject, self.number = ledger, subject, number
        self.snapshot = Snapshot(
            inputs.tensors,
            whole_storage=subject.whole_storage,
            true_offsets=subject.true_offsets,
            read_only=subject.read_only,
            cautious=not subject.proven,
        )
        self.ambient = Ambient.now(accelerators_of(inputs.tensors))
        self.inputs = replace(inputs, tensors=[])
        self.dtypes = self.ambient.autocast_dtypes | self.snapshot.dtypes
        self.log = Log() if subject.communicates else None
        devices = {tensor.device.type for tensor in inputs.tensors if tensor.dtype is torch.float32}
        self.dtypes |= reduced_dtypes(devices, multiplies=subject.multiplies, convolves=subject.convolves)
        self.drew = self.awaits_backward = False
        self.waiting: list[Run] = []
        """The twin's run, if there is one, and the eager run, until their backward."""

    def evidence(self, incoming: Gradients | None) -> Evidence | None:
        traced = self.inputs.traced
        return Evidence(traced, self.number, self.snapshot, self.ambient, incoming, self.log) if traced else None

    def tidy(self, outcome: Outcome) -> None:
        """Leaves as much memory as it can to whoever is about to be told of a fault."""
        if self.snapshot.is_large and _has_fault(outcome):
            release_free_memory()

    @cached_property
    def precision(self) -> Precision:
        return precision_of(self.dtypes | self.subject.dtypes)

    def compare(self, program: Run, boundary: Boundary | None) -> Outcome:
        if self.log:
            self.log.wait()
        self.snapshot.settle()
        self.subject.proven = True
        if changed := self.snapshot.changed():
            return self._blame_write(changed)
        with self.ambient.again():
            copies = self.snapshot.copies(lend=True)
            with nullcontext() if self.subject.dtypes else Dtypes(self.subject.dtypes):
                eager = Run.on_copies(self.inputs.eager, copies, self._ranks())
            self.drew = self.ambient.random.has_moved()
        twin = self._run(self.inputs.twin) if self.inputs.twin else None
        outcome = _if_matched(
            self._compare_results(twin or program, eager), [run.ranks for run in (eager, twin) if run]
        )
        if _has_fault(outcome):
            return outcome
        if self.drew and not self.subject.sampled and (twin or outcome is Skip.RANDOM):
            self.subject.sampled = True
            if unlike := self._compare_distributions(eager):
                return [*([] if isinstance(outcome, Skip) else outcome), unlike]
        if boundary and not isinstance(outcome, Skip) and len(program.outputs) == len(eager.outputs):
            self._await_backward(program, boundary, eager, twin)
        return outcome

    def _blame_write(self, changed: list[int]) -> Outcome:
        """Borrowed inputs have changed during the compiled call. That is its fault if eager leaves them alone."""
        self.subject.read_only -= set(changed)
        with self.ambient.again():
            now, after = self.snapshot.copies(lend=True)[0], self.snapshot.copies()
            Run.on_copies(self.inputs.eager, after, self._ranks())
        if not all(holds_the_same(now[index], after[0][index]) for index in changed):
            return Skip.CHANGED
        value = Value(Role.INPUT, self.inputs.names[changed[0]])
        return [self._difference(value, Aspect.VALUES, Judgement.FAULT, detail="eager does not write to it")]

    def _values(self, run: Run) -> list[Value]:
        outputs = [Value(Role.OUTPUT, str(index)) for index in range(len(run.outputs))]
        return [*outputs, *(Value(Role.INPUT, name) for name in self.inputs.names)]

    def _compare_distributions(self, eager: Run) -> Difference | None:
        """The twin draws as eager does, so a fault in the compiler's own way of drawing does not show in it."""
        if self.inputs.compiled is None:
            return None

        snapshot = self.snapshot.private()

        def sample(function: Flat, seed: int) -> list[Any]:
            with self.ambient.again():
                self.ambient.random.seed(seed)
                return Run.on_copies(function, snapshot.copies(lend=True), self._ranks()).outputs

        mine, theirs = partial(sample, self.inputs.compiled), partial(sample, self.inputs.eager)
        if (found := first_unlike(mine, theirs, self.precision.tolerance)) is None:
            return None
        return self._difference(self._values(eager)[found[0]], Aspect.DISTRIBUTION, Judgement.FAULT, detail=found[1])

    def _compare_results(self, compiled: Run, eager: Run) -> Outcome:
        values, found = self._values(eager), []
        for mismatch in mismatches(compiled, eager, values):
            doubtful = mismatch.lost_alias and self.subject.may_view_or_copy
            if mismatch.aspect is Aspect.SHAPE and mismatch.index is not None:
                if self.drew and not self._same_draws():
                    return Skip.RANDOM
                evaluate = partial(self._results_of, self.inputs.eager, places=[mismatch.index])
                doubtful = shape_can_vary(0, evaluate, self.ambient.devices)
            judgement = Judgement.UNDECIDED if doubtful else Judgement.FAULT
            found.append(self._difference(mismatch.value, mismatch.aspect, judgement, detail=mismatch.detail))
            if not doubtful:
                return found
        judged = self._compare_values(values, compiled.results, eager.results, self._results_of)
        return judged if isinstance(judged, Skip) else found + judged

    def _await_backward(self, program: Run, boundary: Boundary, eager: Run, twin: Run | None) -> None:
        tampering = Tampering(program.inputs, eager.inputs)

        def listener(incoming: Gradients, left: Gradients) -> None:
            if not self.ledger.fault:
                self.ledger.keep(self.evidence(incoming))
                outcome = _guarded(self._compare_gradients, incoming, left)
                self.waiting.clear()
                self.tidy(outcome)
                self.ledger.backward(Skip.CHANGED if tampering.happened and _has_fault(outcome) else outcome)
                self.ledger.keep(None)

        tap = Tap(listener, self.ledger.backward, tampering.look, self.log)
        tap.attach(boundary, program.results)
        if tap.waiting:
            self.awaits_backward, self.waiting = True, [twin, eager] if twin else [eager]
            waiting = self.subject.waiting
            waiting.append(weakref.ref(tap))
            if len(waiting) > _MOST_WAITING and (oldest := waiting.popleft()()) and oldest.waiting:
                oldest.close(Skip.BACKLOG)

    def _compare_gradients(self, incoming: Gradients, left: Gradients) -> Outcome:
        if changed := self.snapshot.changed():
            self.subject.read_only -= set(changed)
            return Skip.CHANGED
        if any(wrappers.is_redistributed(each, self.waiting[-1].results[i]) for i, each in incoming.items()):
            return Skip.COLLECTIVE
        if self.log:
            self.log.wait()
        wanted, actual, ranks = list(left), list(left.values()), [run.ranks for run in self.waiting]
        left.clear()
        ambient = Ambient.now(self.ambient.devices)
        with ambient.again():
            if self.inputs.twin:
                actual.clear()
                actual = self.waiting.pop(0).gradients(incoming, wanted)
            expected = self.waiting.pop().gradients(incoming, wanted)

        def gradients_of(function: Flat, mode: Any, places: list[int]) -> list[Any]:
            # Asking for fewer gradients would leave out collectives, which are matched by their order.
            asked = wanted if self.log else [wanted[place] for place in dict.fromkeys(places)]
            run = self._run(function, mode)
            with ambient.again(), mode:
                found = dict(zip(asked, run.gradients(incoming, asked), strict=True))
            return [found[wanted[place]] for place in places]

        values = [Value(Role.GRADIENT, self.inputs.names[index]) for index in wanted]
        outcome = _if_matched(self._compare_values(values, actual, expected, gradients_of), ranks)
        # A step would move this rank alone, whereas the gradients tell of all ranks.
        steppable = not (self.subject.communicates or self.snapshot.has_parts)
        if self.inputs.twin and values and steppable and not (self.subject.sloped or _has_fault(outcome)):
            self.subject.sloped = True
            if detail := self._compare_slopes(incoming, wanted, ambient):
                found = self._difference(values[0], Aspect.SLOPE, Judgement.FAULT, detail=detail)
                return [*([] if isinstance(outcome, Skip) else outcome), found]
        return outcome

    def _compare_slopes(self, incoming: Gradients, wanted: list[int], ambient: Ambient) -> str | None:
        """The program's backward has been compiled by now, so running another changes nothing about it."""

        def shifted(function: Flat, seed: int, shifts: dict[int, tuple[Any, float]]) -> Run:
            if self.snapshot.is_large:
                release_free_memory()
            with self.ambient.again():
                self.ambient.random.seed(seed)
                copies = self.snapshot.copies()
                for index, (direction, factor) in shifts.items():
                    copies[0][index].data.add_(direction, alpha=factor)
                return Run.on_copies(function, copies)

        if self.inputs.compiled is None:
            return None
        mine, theirs = partial(shifted, self.inputs.compiled), partial(shifted, self.inputs.eager)
        with ambient.again(), suppress(RuntimeError):  # An expanded input cannot be shifted.
            return contradiction(mine, theirs, incoming, wanted, 2e-2 if self.precision.narrow else 1e-3)
        return None

    def _compare_values(self, values: list[Value], actuals: list[Any], expecteds: list[Any], rerun: Rerun) -> Outcome:
        """Empties the two lists, so that what is under no suspicion is freed before anything runs in float64."""
        suspects, unalike = self._sift(values, actuals, expecteds)
        judged = self._judge(suspects, rerun)
        return judged if isinstance(judged, Skip) else judged + unalike

    def _sift(
        self, values: list[Value], actuals: list[Any], expecteds: list[Any]
    ) -> tuple[list[Suspect], list[Difference]]:
        """What to hold against float64, and the values that cannot be judged since they are wrapped differently."""
        differing, unalike = [], []
        for index, (value, actual, expected) in enumerate(zip(values, actuals, expecteds, strict=True)):
            found = list(self._suspects(index, value, actual, expected))
            if actual is None or expected is None or wrappers.arranged_alike(actual, expected):
                differing += found
            elif _shapes(actual) != _shapes(expected) or not all(suspect.tolerated for suspect in found):
                names = [wrappers.type_name(wrappers.arrived(each)) for each in (actual, expected)]
                detail = f"compiled {names[0]} and eager {names[1]} keep their numbers in different ways"
                unalike.append(self._difference(value, Aspect.VALUES, Judgement.UNDECIDED, detail=detail))
        actuals.clear()
        expecteds.clear()
        suspects = [suspect for suspect in differing if not suspect.tolerated]
        if not suspects and differing:
            largest = max(differing, key=lambda suspect: suspect.gap.relative)
            suspects = [largest] if largest.gap.relative > 2 * self.ledger.worst_distance else []
        return suspects, unalike

    def _judge(self, suspects: list[Suspect], rerun: Rerun) -> Outcome:
        """Goes in batches, and stops after the first with a fault in it."""
        if all(suspect.tolerated for suspect in suspects):
            if self.snapshot.is_large:  # A float64 run would be dear, and only add figures.
                return [self._conclude(suspect, Verdict(Judgement.ROUNDING)) for suspect in suspects]
        elif self.drew and not self._same_draws():
            return Skip.RANDOM

        def evaluate(batch: list[Suspect], mode: Any) -> list[Any]:
            results = rerun(self.inputs.eager, mode, [suspect.index for suspect in batch])
            return [in_full(_part(result, suspect.part)) for suspect, result in zip(batch, results, strict=True)]

        judged: list[tuple[Suspect, Verdict]] = []
        for batch in _batches(suspects, self.snapshot.nbytes // 4):
            verdicts = judge(batch, partial(evaluate, batch), self.ambient.devices, self.precision)
            judged += zip(batch, verdicts, strict=True)
            if any(verdict.judgement is Judgement.FAULT for verdict in verdicts):
                break
        for suspect in suspects:
            suspect.actual = suspect.expected = None
        faulty = [suspect for suspect, verdict in judged if verdict.judgement is Judgement.FAULT]
        if faulty and self.drew and not self._differs_in_any_order(faulty[0], rerun):
            self.subject.streams_differ = True
            return Skip.RANDOM
        return [self._conclude(suspect, verdict) for suspect, verdict in judged]

    def _conclude(self, suspect: Suspect, verdict: Verdict) -> Difference:
        if verdict.judgement is Judgement.ROUNDING and not suspect.tolerated:
            all_noise = (verdict.eager_error or 0.0) >= ALL_NOISE and suspect.value.role is Role.GRADIENT
            if (self.precision.narrow or all_noise) and not verdict.close_call:
                self.subject.noise.expect(suspect.value, suspect.gap)
            else:
                self.subject.noise.observe(suspect.value, suspect.gap, self.number // self.ledger.options.every)
        return self._difference(
            suspect.value,
            verdict.aspect,
            verdict.judgement,
            distance=None if verdict.aspect is Aspect.NON_FINITE else suspect.gap.relative,
            compiled_error=verdict.compiled_error,
            eager_error=verdict.eager_error,
            detail=verdict.detail,
        )

    def _suspects(self, index: int, value: Value, actual: Any, expected: Any) -> Iterator[Suspect]:
        for path in wrappers.parts_of(actual if expected is None else expected):
            if suspect := self._suspect(index, value, path, _part(actual, path), _part(expected, path)):
                yield suspect

    def _suspect(self, index: int, value: Value, part: str, actual: Any, expected: Any) -> Suspect | None:
        for each in (actual, expected):
            if isinstance(each, torch.Tensor) and not _is_readable(each):
                self.ledger.unsupported(wrappers.type_name(each))
                return None
        missing = actual is None
        if value.role is Role.GRADIENT and missing != (expected is None):
            actual, expected = (torch.zeros_like(expected), expected) if missing else (actual, torch.zeros_like(actual))
        if not _comparable(actual, expected) or (value.role is Role.INPUT and same_bits(actual, expected)):
            return None
        actual, expected = numbers(actual), numbers(expected)
        apart = gap(actual, expected)
        if not (apart.absolute or apart.relative or apart.non_finite):
            return None
        options = self.ledger.options
        rtol = self.precision.tolerance if options.rtol is None else options.rtol
        tolerated = (
            apart.relative <= rtol or apart.absolute <= (options.atol or 0.0) or self.subject.noise.covers(value, apart)
        )
        tolerated = tolerated and not options.strict and expected.is_floating_point() and not apart.non_finite
        return Suspect(value, index, actual, expected, apart, tolerated, missing, part)

    def _same_draws(self) -> bool:
        """Equal seeds are not enough: compiled code may fill a mask in another order, or drop an unused draw."""
        compiled = self.inputs.twin or self.inputs.compiled
        if compiled is None:
            return False
        mine, theirs = Draws(self.ambient.devices), Draws(self.ambient.devices)
        self._run(compiled, mine)
        self._run(self.inputs.eager, theirs)
        self.subject.streams_differ = not (theirs.draws and mine.same_as(theirs))
        return not self.subject.streams_differ

    def _differs_in_any_order(self, suspect: Suspect, rerun: Rerun) -> bool:
        """Two masks of one shape may have swapped places, which the list of draws does not show."""
        functions = self.inputs.twin or self.inputs.compiled or self.inputs.eager, self.inputs.eager
        actual, expected = (
            rerun(function, Reseeding(self.ambient.random), [suspect.index])[0] for function in functions
        )
        again = self._suspect(
            suspect.index, suspect.value, suspect.part, _part(actual, suspect.part), _part(expected, suspect.part)
        )
        return again is not None and (again.gap.non_finite or again.gap.relative > suspect.gap.relative / 4)

    def _results_of(self, function: Flat, mode: Any, places: list[int]) -> list[Any]:
        results = self._run(function, mode).results
        return [results[place] for place in places]

    def _run(self, function: Flat, mode: Any = None) -> Run:
        if mode and self.snapshot.is_large:
            release_free_memory()
        with self.ambient.again():
            copies = self.snapshot.copies(wide=isinstance(mode, Float64), lend=function is self.inputs.eager)
            with mode or nullcontext():
                return Run.on_copies(function, copies, self._ranks())

    def _ranks(self) -> Simulation | None:
        return Simulation(self.log) if self.log else None

    def _difference(self, value: Value, aspect: Aspect, judgement: Judgement, **figures: Any) -> Difference:
        return Difference(self.subject.name, self.number, value, aspect, judgement, **figures)


def _comparable(actual: Any, expected: Any) -> bool:
    if not (isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor)):
        return isinstance(actual, (int, float)) and isinstance(expected, (int, float))
    return bool(actual.shape == expected.shape)


def _is_readable(tensor: Any) -> bool:
    return is_plain(tensor) or wrappers.is_sparse(tensor)


def _part(value: Any, path: str) -> Any:
    return wrappers.parts_of(value).get(path)


def _shapes(value: Any) -> dict[str, Any]:
    return {path: getattr(part, "shape", None) for path, part in wrappers.parts_of(value).items()}


def _batches(suspects: list[Suspect], most: int) -> Iterator[list[Suspect]]:
    batch: list[Suspect] = []
    size, limit = 0, _FIRST_BATCH
    for suspect in suspects:
        if batch and size + suspect.expected.nbytes > limit:
            yield batch
            batch, size, limit = [], 0, max(min(4 * limit, most), _FIRST_BATCH)
        batch.append(suspect)
        size += suspect.expected.nbytes
    if batch:
        yield batch


def _has_fault(outcome: Outcome) -> bool:
    return not isinstance(outcome, Skip) and any(each.judgement is Judgement.FAULT for each in outcome)


def _if_matched(outcome: Outcome, simulations: list[Simulation | None]) -> Outcome:
    """A fault stands only if the collectives of these runs paired off with the program's beyond doubt."""
    if isinstance(outcome, Skip) or not _has_fault(outcome):
        return outcome
    if not any(simulation.matching.is_doubtful for simulation in simulations if simulation):
        return outcome
    detail = "its collectives could not be paired with eager's"
    return [
        structs.replace(each, judgement=Judgement.UNDECIDED, detail=detail)
        if each.judgement is Judgement.FAULT
        else each
        for each in outcome
    ]
