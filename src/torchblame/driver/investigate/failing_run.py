"""The subject of every question, and the rule for whether another run fails in the same way."""

from dataclasses import dataclass, replace

from torchblame.driver.search.answer import Answer
from torchblame.model.decisions.decision import Decision
from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import Plan
from torchblame.model.failure import Ending, Failure
from torchblame.model.protocol.outcome import Outcome


@dataclass(frozen=True)
class FailingRun:
    """A plan that was seen to fail. Other outcomes are judged against its failure."""

    plan: Plan
    outcome: Outcome
    needs: tuple[Decision, ...] = ()
    """Decisions without which it has been seen to pass. They are conditions of any cause that is found in it."""
    with_all_graphs: "FailingRun | None" = None
    """If only some of the graphs are compiled in it, the run that it was narrowed from."""

    @property
    def failure(self) -> Failure:
        assert self.outcome.failure is not None
        return self.outcome.failure

    def decisions(self, *kinds: Kind) -> list[Decision]:
        return self.outcome.of(*kinds)

    def narrowed_to(self, run: "FailingRun") -> "FailingRun":
        """Returns `run`, with what earlier questions have established about this one."""
        return replace(run, needs=run.needs or self.needs, with_all_graphs=run.with_all_graphs or self.with_all_graphs)

    def judge(self, plan: Plan, outcome: Outcome) -> Answer:
        """Returns whether another plan's outcome is this failure, another, a pass, or no evidence."""
        if outcome.void:
            return Answer.VOID
        if outcome.failure:
            return Answer.FAILS if outcome.failure.same_as(self.failure) else Answer.OTHER
        # A pass counts only if it is the plan's doing, and not because the compiler gave up.
        thrown = set(plan.off) - set(self.plan.off)
        never_fired = bool(thrown) and thrown.isdisjoint(outcome.refused)
        gave_up = set(outcome.fallbacks) - set(self.outcome.fallbacks if not self.failure.compiling else ())
        return Answer.VOID if never_fired or gave_up or self._went_unjudged(outcome) else Answer.PASSES

    def _went_unjudged(self, outcome: Outcome) -> bool:
        """Whether a wrong result may be gone only because it was not compared, or not told from rounding."""
        before, now = self.outcome.tally, outcome.tally
        if self.failure.ending is not Ending.WRONG or before is None or now is None:
            return False
        return now.doubts_over(before)
