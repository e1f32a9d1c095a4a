"""Compares sampled calls of a compiled function with rehearsals of its original."""

import math
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from msgspec import structs

from torchblame.debug_log import swallowed
from torchblame.model.checks.comparison import (
    Difference,
    DifferenceKind,
    Judgement,
    NotCompared,
    OriginalCalls,
    Value,
    ValueRole,
)
from torchblame.model.source import Owner
from torchblame.target.compare.call import Comparison
from torchblame.target.compare.ledger import CallResult, Ledger
from torchblame.target.compare.original import surroundings
from torchblame.target.compare.original.copying import Before
from torchblame.target.compare.original.fence import UnrehearsableError
from torchblame.target.compare.original.pairing import Pairing, Path, leaf_of
from torchblame.target.compare.original.rehearsal import Call, Rehearsal
from torchblame.target.compare.original.schedule import Schedule
from torchblame.target.compare.original.tape import Tape
from torchblame.target.compare.original.tensors import Tensors
from torchblame.target.compare.reference.ambient import Ambient, RandomState, accelerators_of, never_traced
from torchblame.target.compare.reference.backward import Boundary
from torchblame.target.compare.state import ComparedCall
from torchblame.target.compare.subject import Inputs, Subject

_SCALARS = 1e-3
"""A graph may do in float32 what the original does with Python floats, as for the bias correction of Adam."""
_LEAST_LEEWAY, _OF_THE_GRAPHS = 1e-5, 4
_LARGE = 256 << 20
"""Bytes that a call computes, from which it counts as large whatever its inputs."""
_MOST_WAITING = 4
_DRAWS = "draws random numbers that eager cannot repeat"
_ASKS = "asks whether it is being compiled, and may differ on purpose"


class Originals:
    """Wraps compiled functions, and keeps count of the calls that were compared with their originals."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.faults = 0
        """How many faults the job has met. A call during which one was cured may still show it."""
        self._functions: dict[str, _Function] = {}

    @property
    def tally(self) -> tuple[OriginalCalls, ...]:
        return tuple(each.record for each in list(self._functions.values()) if each.record.calls)

    def calls(self, name: str) -> int:
        return self._functions[name].record.calls if name in self._functions else 0

    def wrap(self, original: Any, compiled: Callable[..., Any], name: str, *, same_draws: bool) -> Callable[..., Any]:
        """`same_draws` says that the graphs run eagerly, and so draw the numbers that the original draws."""
        function = self._functions.setdefault(name, _Function(self, name, same_draws))
        begin = torch.compiler.disable(function.begin)

        @never_traced
        def checked(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or (check := begin(original, args, kwargs)) is None:
                return compiled(*args, **kwargs)
            return check.around(compiled, args, kwargs)

        return checked


class _Function:
    """What is known about all the compiled functions of one name."""

    def __init__(self, originals: Originals, name: str, same_draws: bool) -> None:
        self.originals, self.name, self.same_draws = originals, name, same_draws
        self.record = OriginalCalls(name)
        self.schedule = Schedule()
        self.takes_gradients = False
        self.waiting: deque[weakref.ref[_Check]] = deque()
        self._lock = threading.Lock()

    def begin(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "_Check | None":
        with self._lock:
            self.record = structs.replace(self.record, calls=(number := self.record.calls + 1))
        ledger, call = self.originals.ledger, Call(original, args, kwargs)
        if ledger.fault or not ledger.options.selects(number):
            return None
        try:
            return _Check(self, call, number) if self.schedule.is_due(call, number) else None
        except UnrehearsableError as error:
            self.hindered(str(error))
        except Exception:
            swallowed("preparing to compare a call with the original")
            self.hindered("can reach an object that cannot be copied")
        return None

    def hindered(self, reason: str) -> None:
        record = self.record
        self.record = structs.replace(record, hindered=record.hindered + 1, reason=record.reason or reason)


class _Outcomes(Ledger):
    """The ledger of one call. Its rounding is of no interest, since the call's graphs have been judged already."""

    def __init__(self, ledger: Ledger, on_fault: Callable[[Difference], None], on_backward: Callable[[], None]) -> None:
        super().__init__(structs.replace(ledger.options, strict=False), on_fault)
        self._graphs, self._on_backward = ledger, on_backward

    def leeway(self, value: Value, size: int) -> float:
        """A tensor has little more than the graphs' own rounding, or a stale step size would hide in a large state."""
        if size <= 1 or value.role is ValueRole.GRADIENT:
            return _SCALARS
        return min(_SCALARS, max(_LEAST_LEEWAY, _OF_THE_GRAPHS * self._graphs.usual_rounding))

    @property
    def worst_distance(self) -> float:
        return math.inf

    def backward(self, function: str, number: int, outcome: CallResult) -> None:
        if not isinstance(outcome, NotCompared):
            self._on_backward()
        super().backward(function, number, outcome)


class _Check:
    """One call. A first rehearsal, made before it, finds what the original uses and what it does."""

    def __init__(self, function: _Function, call: Call, number: int) -> None:
        if reason := surroundings.obstacle():
            raise UnrehearsableError(reason)
        self._function, self._number, self._faults = function, number, function.originals.faults
        self._saved: tuple[Call, Before] | None = call, Before()
        self._first: Rehearsal | None = self._rehearsed(*self._saved)
        found = self._first.fence.tensors
        used, self._asked = found.used(), self._first.fence.asked_if_compiling
        self._tensors = [tensor for tensor, _ in used]
        self._paths: list[Path] = []
        self._values: list[Value] = []
        self._doubt = _ASKS if Owner.USER in self._asked else None
        if self._first.fence.has_used_addresses:
            self._doubt = self._doubt or "goes by the id or hash of objects, which their copies do not share"
        self._hides_draws = False
        read_only = {index for index, (_, is_written) in enumerate(used) if not is_written}
        subject = Subject(function.name, set(found.dtypes), whole_storage=False, read_only=read_only, may_borrow=True)
        subject.scalars = _SCALARS
        names = [str(self._first.before.objects[id(tensor)][2]) for tensor in self._tensors]
        self._outcomes = _Outcomes(function.originals.ledger, self._found, self._backward_compared)
        self._call: ComparedCall | None = ComparedCall(
            self._outcomes, subject, number, Inputs(self._tensors, names, self._eager)
        )
        function.schedule.is_large = is_large = self._call.snapshot.is_large or found.computed > _LARGE
        # Gradients would keep one more set of activations. Those of a tensor that was written to would pass the fence,
        # and autocast shares its casts between calls.
        ambient = self._call.ambient
        skips_backward = is_large or found.has_made_history or ambient.inference or ambient.autocast_dtypes
        self._boundary = None if skips_backward else Boundary(self._tensors)
        self._has_backward = not skips_backward

    def _rehearsed(self, call: Call, before: Before) -> Rehearsal:
        function, tensors = self._function, Tensors()
        while True:
            rehearsal = Rehearsal(call, before, tensors, keeps_activations=function.takes_gradients)
            try:
                with (ambient := Ambient.now(accelerators_of([]))).again():
                    rehearsal.run()
                    self._drew = ambient.random.has_moved()
                return rehearsal
            except UnrehearsableError:
                if not (tensors.needs_more_copies or rehearsal.fence.needs_activations):
                    raise
                function.takes_gradients |= rehearsal.fence.needs_activations
                tensors = tensors.anew()
            finally:
                function.schedule.learn(call, rehearsal)

    def _eager(self, copies: list[Any]) -> list[Any]:
        if self._saved is None:
            raise UnrehearsableError("waited too long for its backward pass")
        random, tensors = RandomState.of(accelerators_of([])), Tensors(list(zip(self._tensors, copies, strict=True)))
        keeps = self._has_backward or self._function.takes_gradients
        rehearsal = Rehearsal(*self._saved, tensors, keeps_activations=keeps).run()
        if self._hides_draws:
            random.restore()
        return rehearsal.behind_the_fence([leaf_of(rehearsal, path) for path in self._paths], copies)

    @never_traced
    def around(self, compiled: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tape = self._start()
        try:
            result = compiled(*args, **kwargs)
        finally:
            self._end(tape)
        self._finish(result, tape)
        return result

    @torch.compiler.disable
    def _start(self) -> Tape | None:
        return Tape(self._tensors).start() if self._drew and not self._function.same_draws else None

    @torch.compiler.disable
    def _end(self, tape: Tape | None) -> None:
        if tape:
            tape.stop()

    @torch.compiler.disable
    def _finish(self, result: Any, tape: Tape | None) -> None:
        call, self._call = self._call, None
        assert call
        try:
            reason = self._compare(call, result, tape)
        except Exception:
            swallowed("comparing a call with the original")
            reason = "gives results that cannot be compared"
        function = self._function
        if reason:
            function.hindered(reason)
        else:
            function.record = structs.replace(function.record, compared=(*function.record.compared, self._number))
        function.waiting.append(weakref.ref(self))
        if not call.awaits_backward:
            self._let_go()
        if len(function.waiting) > _MOST_WAITING and (oldest := function.waiting.popleft()()):
            oldest._let_go()

    def _let_go(self) -> None:
        """Drops the program's objects. One of them may hold a result, whose autograd graph holds this."""
        self._saved, self._first, self._tensors = None, None, []

    def _compare(self, call: ComparedCall, result: Any, tape: Tape | None) -> str | None:
        """Reports a fault if there is one. Returns why the call could not be judged, if it could not."""
        assert self._first
        pairing, has_read_values = Pairing(self._first, result), self._first.fence.tensors.has_read_values
        if pairing.is_of_strings and self._first.fence.variables.makes_sets:
            return "makes a set, whose order may differ"
        mismatch, leaves, self._first = pairing.mismatch or self._stray_write(self._first), pairing.leaves, None
        self._has_backward &= pairing.is_complete and not mismatch
        del pairing
        if Owner.LIBRARY in self._asked:  # A library means its results to be the same, but not its own state.
            state = [leaf.compiled for leaf in leaves if leaf.value.role is ValueRole.STATE]
            self._has_backward &= not any(getattr(each, "requires_grad", False) for each in state)
            leaves = [leaf for leaf in leaves if leaf.value.role is ValueRole.OUTPUT]
        excuse = None
        if mismatch and self._asked & {Owner.USER, Owner.LIBRARY}:
            excuse = _ASKS
        elif mismatch and self._doubt:
            return self._doubt
        elif mismatch and has_read_values:
            return "takes decisions on the values of tensors, which rounding may change"
        elif mismatch:
            self._report(call.difference(mismatch[0], DifferenceKind.VALUES, Judgement.FAULT, detail=mismatch[1]))
            return None
        self._paths, self._values = [leaf.path for leaf in leaves], [leaf.value for leaf in leaves]
        results = [leaf.compiled for leaf in leaves]
        if not self._has_backward and any(getattr(each, "requires_grad", False) for each in results):
            self._function.record = structs.replace(self._function.record, skips_gradients=True)
        twin = tape.replay(results, len(self._tensors)) if tape else None
        call.inputs, self._hides_draws = replace(call.inputs, twin=twin), self._drew and not twin
        if tape and not twin:
            self._doubt = self._doubt or _DRAWS
        Comparison(call, self._tensors, self._boundary if self._has_backward else None).finish(results)
        self._boundary, tally = None, self._outcomes.tally
        if tally.fault or tally.undecided:
            return self._doubt or (None if tally.fault else "differs in a way that may be rounding")
        if NotCompared.RANDOM in tally.obstacles:
            return _DRAWS
        return excuse if tally.compared else "gives results that cannot be compared"

    def _stray_write(self, first: Rehearsal) -> tuple[Value, str] | None:
        """Finds a tensor that the compiled call wrote to, and that the original never looks at."""
        for tensor, is_certain in first.fence.tensors.written_by_others():
            if not is_certain:
                self._doubt = self._doubt or "may write to a large tensor that the original leaves alone"
            return Value(ValueRole.INPUT, str(first.before.objects[id(tensor)][2])), "eager does not write to it"
        return None

    def _backward_compared(self) -> None:
        record = self._function.record
        self._function.record = structs.replace(record, with_gradients=(*record.with_gradients, self._number))

    def _found(self, difference: Difference) -> None:
        value = difference.value
        if value.role is ValueRole.OUTPUT and int(value.name) < len(self._values):
            value = self._values[int(value.name)]
        if not self._doubt:
            self._report(structs.replace(difference, value=value))

    def _report(self, difference: Difference) -> None:
        originals = self._function.originals
        if originals.faults == self._faults:
            originals.ledger.convict(structs.replace(difference, is_against_original=True))
