"""Keeps the smallest candidate that still has the same failure and the same culprit."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Generic, TypeVar

from torchblame.driver.investigate.experiments import Experiments
from torchblame.driver.investigate.explanation import Cause
from torchblame.model.decisions.decision import lasting_id
from torchblame.model.decisions.kinds import Trait
from torchblame.model.decisions.plan import UNCOMPILED, Plan
from torchblame.model.failure import Ending, Failure
from torchblame.model.protocol.outcome import Outcome
from torchblame.model.protocol.probing import Variant

T = TypeVar("T")


class NoReproError(Exception):
    """Raised when there is no repro, with the reason as its message."""


class OutOfTimeError(Exception):
    pass


@dataclass(frozen=True)
class Test:
    """What a candidate must do: fail like the original, and pass both with the culprit off and uncompiled."""

    plan: Plan
    """Has the other faults of the program off."""
    cause: Cause
    is_same: Callable[[Failure], bool]
    judged: Plan | None = None
    """For a candidate that runs eagerly first and then compares: under this plan, float64 must show it to be wrong."""

    def control(self, failing: Outcome) -> Plan | None:
        """Returns the plan with the culprit off, or None if this outcome lacks the failure or the culprit.

        The culprit is known by its kind and name, since its id may move as the graph shrinks.
        """
        if failing.failure is None or not self.is_same(failing.failure):
            return None
        if self.cause.kind.has(Trait.SAME_IN_ANY_GRAPH):
            return self.plan.without(self.cause.ids)
        wanted = {(decision.kind, decision.name) for decision in self.cause.decisions}
        found = [d for d in failing.decisions if (d.kind, d.name) in wanted or d.id in self.cause.ids]
        # Some of its like may arise only once it is off.
        later = self.cause.namesakes if self.cause.alike else []
        return self.plan.without([*(decision.id for decision in found), *later]) if found else None

    def is_cured(self, control: Plan, outcome: Outcome) -> bool:
        fired = not (set(control.off) - set(self.plan.off)).isdisjoint(outcome.refused)
        return outcome.passed and fired and not outcome.fallbacks


class Shrinker(Generic[T]):
    def __init__(
        self, experiments: Experiments, test: Test, variant_of: Callable[[T], Variant], deadline: float
    ) -> None:
        self._experiments, self._test, self._variant_of, self._deadline = experiments, test, variant_of, deadline
        self._tried: set[str] = set()
        self.best: T | None = None

    def first(self, candidates: Iterable[T]) -> bool:
        """Takes the first candidate that will do, if there is one. They are tried side by side."""
        untried = ((c, variant) for c in candidates if (variant := self._variant_of(c)).script not in self._tried)
        width = 1
        while batch := list(islice(untried, width)):
            batch += islice(untried, (width := self._experiments.prober.width_of(batch[0][1])) - len(batch))
            if time.monotonic() > self._deadline:
                raise OutOfTimeError
            outcomes = self._experiments.run_each([(variant, self._test.plan) for _, variant in batch])
            for (candidate, variant), outcome in zip(batch, outcomes, strict=True):
                self._tried.add(variant.script)
                control = self._test.control(outcome)
                if control and self._needs_the_culprit(variant, control):
                    self.best = candidate
                    return True
        return False

    def exhaust(self, passes: Sequence[Callable[[T], Iterable[T]]]) -> None:
        """Goes through the passes, each for as long as it gets anywhere, until none does."""
        moved = True
        while moved:
            moved = False
            for smaller in passes:
                assert self.best is not None
                while self.first(smaller(self.best)):
                    moved = True

    def _needs_the_culprit(self, variant: Variant, control: Plan) -> bool:
        """Whether the variant passes with the culprit off, and its failure is a true fault of the compiler.

        A cut can leave mere rounding, or an op that raises in eager and that the compiler drops as dead.
        """
        judged = self._test.judged
        cured, other = self._experiments.run_each([(variant, control), (variant, judged or UNCOMPILED)])
        is_wrong = other.failure is not None and other.failure.ending is Ending.WRONG
        return self._test.is_cured(control, cured) and (is_wrong if judged else other.passed)


def outlasting_edits(plan: Plan, cause: Cause) -> Plan:
    """Returns a plan that keeps the script's other faults off after an edit, which renames the graph."""
    culprits = set(map(lasting_id, cause.ids))
    return plan.without(lasting for lasting in map(lasting_id, plan.off) if lasting not in culprits)


def chunks(items: Sequence[T]) -> Iterable[Sequence[T]]:
    """Yields all the items, then each half, each quarter and so on down to each one."""
    size = len(items)
    while size:
        yield from (items[start : start + size] for start in range(0, len(items), size))
        size = (size + 1) // 2 if size > 1 else 0
