"""Counts compared and skipped calls, and keeps the differences that are worth reporting."""

import threading
from collections import Counter
from collections.abc import Callable

from msgspec import structs

from torchblame.model.checks.comparison import (
    BY_CHOICE,
    Check,
    Checking,
    Difference,
    Judgement,
    NotCompared,
    Omission,
    Tally,
    Value,
)
from torchblame.target.compare.evidence import Evidence
from torchblame.target.compare.reference.backward import compiled_backwards
from torchblame.target.errors import device

_LONGEST_ERROR = 160

CallResult = NotCompared | list[Difference]
"""The differences that a comparison found, or why there was no comparison."""


def differences_in(outcome: CallResult) -> list[Difference]:
    return [] if isinstance(outcome, NotCompared) else outcome


def has_fault(outcome: CallResult) -> bool:
    return any(each.judgement is Judgement.FAULT for each in differences_in(outcome))


class Ledger:
    def __init__(self, options: Checking, on_fault: Callable[[Difference], None]) -> None:
        self.options = options
        self.fault: Difference | None = None
        self.known_fault: Difference | None = None
        """If every call is one call made again: a fault that it has already been judged to have."""
        self.evidence: Evidence | None = None
        """The faulty call. Until there is one, the latest call, for as long as it may still raise."""
        self._on_fault = on_fault
        self._lock = threading.RLock()
        self._calls: Counter[tuple[str, bool]] = Counter()
        self._made: Counter[tuple[str, Check]] = Counter()
        self._omissions: dict[tuple[str, Check, NotCompared], Omission] = {}
        self._awaited: Counter[str] = Counter()
        """The calls whose backward has not been heard of."""
        self._compiled_backwards = compiled_backwards()
        self._error = ""
        self._unsupported: dict[str, None] = {}
        self._forward: Counter[NotCompared | None] = Counter()
        self._backward: Counter[NotCompared | None] = Counter()
        self._undecided = 0
        self._first_undecided: Difference | None = None
        self._worst: Difference | None = None
        self.usual_rounding = 0.0

    @property
    def tally(self) -> Tally:
        with self._lock:
            unheard = self._unheard()
            omissions = [*self._omissions.values(), *unheard]
            backward = self._backward + Counter({NotCompared.COMPILED_AUTOGRAD: sum(each.calls for each in unheard)})
            return Tally(
                compared=self._forward[None],
                skipped=_by_reason(self._forward),
                backward_compared=self._backward[None],
                backward_skipped=_by_reason(backward),
                undecided=self._undecided,
                first_undecided=self._first_undecided,
                worst_rounding=self._worst,
                fault=self.fault,
                hindered=tuple(dict.fromkeys(each.function for each in omissions if each.check is Check.RESULTS)),
                unsupported=tuple(self._unsupported),
                omissions=tuple(
                    structs.replace(
                        each,
                        made=self._made[each.function, each.check],
                        has_other_results=bool(self._made[each.function, Check.RESULTS]) and each.check is Check.EXPORT,
                    )
                    for each in omissions
                ),
                error=self._error,
                usual_rounding=self.usual_rounding,
            )

    def _unheard(self) -> list[Omission]:
        """Returns the backward passes that compiled autograd may have run. It runs none of the hooks that listen."""
        if compiled_backwards() <= self._compiled_backwards:
            return []
        return [
            Omission(function, Check.GRADIENTS, NotCompared.COMPILED_AUTOGRAD, calls, last=self.calls(function))
            for function, calls in self._awaited.items()
            if calls
        ]

    @property
    def worst_distance(self) -> float:
        return (self._worst.distance or 0.0) if self._worst else 0.0

    def count_anew(self) -> None:
        """Forgets, in a fork, what its parent reports. Calls keep their numbers, and checks that were made stay so."""
        self._lock = threading.RLock()  # Another thread may have held it.
        self._forward, self._backward, self._awaited, self._omissions = Counter(), Counter(), Counter(), {}
        self._undecided, self._first_undecided = 0, None

    def leeway(self, value: Value, size: int) -> float:
        """Returns the relative difference up to which a value of this many elements needs no judging."""
        return 0.0

    def calls(self, function: str) -> int:
        return max(self._calls[function, whole] for whole in (False, True))

    def keep(self, evidence: Evidence | None) -> None:
        if not self.fault:
            self.evidence = evidence

    def admit(self, function: str, obstacle: NotCompared | None = None, *, whole: bool = False) -> int | None:
        """Counts a call of the function, and returns its number if it is to be compared."""
        with self._lock:
            self._calls[function, whole] += 1
            number = self._calls[function, whole]
        self.keep(None)
        if self.fault:
            obstacle = NotCompared.AFTER_FAULT
        elif not self.options.selects(number):
            obstacle = NotCompared.NOT_SELECTED
        if obstacle:
            self.forward(obstacle, function)
            return None
        return number

    def forward(self, outcome: CallResult, function: str) -> None:
        self.note(Check.RESULTS, function, self.calls(function), outcome)
        self._enter(self._forward, outcome)

    def convict(self, fault: Difference) -> None:
        """Reports a fault that lies in none of the graphs, and so has no evidence."""
        self.keep(None)
        self._enter(Counter(), [fault])

    def unsupported(self, type_name: str) -> None:
        with self._lock:
            self._unsupported[type_name] = None

    def note_usual_rounding(self, distance: float) -> None:
        with self._lock:
            self.usual_rounding = max(self.usual_rounding, distance)

    def await_backward(self, function: str) -> None:
        with self._lock:
            self._awaited[function] += 1

    def backward(self, function: str, number: int, outcome: CallResult) -> None:
        with self._lock:
            self._awaited[function] -= 1
        self.note(Check.GRADIENTS, function, number, outcome)
        self._enter(self._backward, outcome)

    def note(self, check: Check, function: str, number: int, outcome: CallResult) -> None:
        """Records that a check of the call with this number was made, or why it was not."""
        with self._lock:
            if not isinstance(outcome, NotCompared):
                self._made[function, check] += 1
            elif outcome not in BY_CHOICE:
                new = Omission(function, check, outcome, first=number, last=number)
                self._omissions[new.key] = self._omissions[new.key] + new if new.key in self._omissions else new

    def failed(self, error: Exception) -> NotCompared:
        """Keeps the first error of a comparison, and returns the reason to count it under."""
        message = str(error).strip().partition("\n")[0]
        self._error = self._error or f"{type(error).__name__}: {message}".removesuffix(": ")[:_LONGEST_ERROR]
        return NotCompared.FAILED

    def _enter(self, counts: Counter[NotCompared | None], outcome: CallResult) -> None:
        if outcome is NotCompared.FAILED or not isinstance(outcome, NotCompared):
            device.synchronize()  # The comparison swallows errors, but a kernel's fault is the program's to get.
        with self._lock:
            counts[outcome if isinstance(outcome, NotCompared) else None] += 1
            known = self.fault
            for difference in differences_in(outcome):
                if difference.judgement is Judgement.FAULT:
                    self.fault = self.fault or difference
                elif difference.judgement is Judgement.UNDECIDED:
                    self._undecided += 1
                    self._first_undecided = self._first_undecided or difference
                elif not self._worst or (difference.distance or 0.0) > self.worst_distance:
                    self._worst = difference
            found = None if known else self.fault
        if found:
            self._on_fault(found)


def _by_reason(counts: Counter[NotCompared | None]) -> tuple[tuple[NotCompared, int], ...]:
    return tuple((reason, count) for reason, count in counts.most_common() if reason)
