"""Counts compared and skipped calls, and keeps the differences that are worth reporting."""

import threading
from collections import Counter
from collections.abc import Callable

from torchblame.model.checks.comparison import BY_CHOICE, Checking, Difference, Judgement, NotCompared, Tally
from torchblame.target.compare.evidence import Evidence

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
        self._hindered: dict[str, None] = {}
        self._unsupported: dict[str, None] = {}
        self._forward: Counter[NotCompared | None] = Counter()
        self._backward: Counter[NotCompared | None] = Counter()
        self._undecided = 0
        self._first_undecided: Difference | None = None
        self._worst: Difference | None = None

    @property
    def tally(self) -> Tally:
        with self._lock:
            return Tally(
                compared=self._forward[None],
                skipped=_by_reason(self._forward),
                backward_compared=self._backward[None],
                backward_skipped=_by_reason(self._backward),
                undecided=self._undecided,
                first_undecided=self._first_undecided,
                worst_rounding=self._worst,
                fault=self.fault,
                hindered=tuple(self._hindered),
                unsupported=tuple(self._unsupported),
            )

    @property
    def worst_distance(self) -> float:
        return (self._worst.distance or 0.0) if self._worst else 0.0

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
        if isinstance(outcome, NotCompared) and outcome not in BY_CHOICE:
            with self._lock:
                self._hindered[function] = None
        self._enter(self._forward, outcome)

    def unsupported(self, type_name: str) -> None:
        with self._lock:
            self._unsupported[type_name] = None

    def backward(self, outcome: CallResult) -> None:
        self._enter(self._backward, outcome)

    def _enter(self, counts: Counter[NotCompared | None], outcome: CallResult) -> None:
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
