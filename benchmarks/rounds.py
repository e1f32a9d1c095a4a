"""A simulation: the real investigation, with a formula in place of the compiler, for several numbers of workers.

One of 10,000 lowerings is guilty, and nothing hints at which. A round is the time of one probe.
"""

import math
import random
import statistics
from collections.abc import Sequence

from torchblame.driver.investigate.experiments import Experiments
from torchblame.driver.investigate.job.questions import find_cause, investigate
from torchblame.driver.investigate.scope import Scope
from torchblame.model.decisions.decision import Decision
from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import Plan, Rung
from torchblame.model.failure import Ending, Failure
from torchblame.model.protocol.outcome import Outcome
from torchblame.model.protocol.probing import Progress, Request, Variant

DECISIONS = tuple(Decision(Kind.LOWERING, f"lowering:{number}", f"op{number}") for number in range(10_000))
TRIALS = 20


class Formula:
    seconds_left, tensors = math.inf, ()

    def __init__(self, guilty: Decision, width: int) -> None:
        self.guilty, self.width, self.rounds = guilty, width, 0
        self.outcomes: dict[Request, Outcome] = {}

    @property
    def count(self) -> int:
        return len(self.outcomes)

    def run(self, requests: Sequence[Request], *, hold: bool = False) -> list[Outcome]:
        new = {request: self.outcome(request.plan) for request in requests if request not in self.outcomes}
        self.rounds += math.ceil(len(new) / self.width)
        self.outcomes |= new
        return [self.outcomes[request] for request in requests]

    def outcome(self, plan: Plan) -> Outcome:
        named, met = set(plan.on), DECISIONS if plan.rung is Rung.FULL else ()
        on = tuple(d for d in met if d.id not in plan.off and (d.kind not in plan.closed or d.id in named))
        failure = Failure(Ending.SIGNAL, "SIGSEGV") if self.guilty in on else None
        return Outcome(failure, decisions=on, refused=plan.off, called_compile=True, backends=("inductor",))

    def name_of(self, variant: Variant) -> str:
        raise NotImplementedError("nothing is captured here")

    def width_of(self, variant: Variant) -> int:
        return self.width

    def stand_by(self) -> None:
        """A formula has no start-up."""

    def expect(self, plan: Plan) -> None:
        """So nothing is gained by knowing its plan early."""


def main() -> None:
    print("| Workers | Rounds, median | Rounds, most | Probes, median |\n|---|---|---|---|")
    for width in (1, 2, 8, 64):
        formulas = [Formula(guilty, width) for guilty in random.Random(0).sample(DECISIONS, TRIALS)]
        for formula in formulas:
            scope = Scope(culprit_only=True, compare=False)
            diagnosis, _ = investigate(find_cause, Experiments(formula, Progress(), scope))
            assert [culprit.id for culprit in diagnosis.culprits] == [formula.guilty.id]
        rounds, probes = [each.rounds for each in formulas], [each.count for each in formulas]
        print(f"| {width} | {statistics.median(rounds):g} | {max(rounds)} | {statistics.median(probes):g} |")


if __name__ == "__main__":
    main()
