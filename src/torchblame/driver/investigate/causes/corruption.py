"""Is the crash cured, or has it only moved out of sight?

Whether a write out of bounds kills the process depends on what lies next in memory. Any switch changes that, and does
so in the same way in every run, so repeats cannot tell such a change from a cure.
"""

from collections.abc import Sequence

from torchblame.driver.investigate.experiments import Experiments, InconclusiveError
from torchblame.driver.investigate.explanation import Cause
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import Caches, Plan, Watch
from torchblame.model.failure import Ending


def rule_out(experiments: Experiments, top: FailingRun, cure: Plan) -> None:
    """Raises unless the cure outlasts changes that leave the generated code alone, and only move things in memory."""
    if not _may_be_corruption(top):
        return
    experiments.progress.question("Does it still pass with memory laid out in another way?")
    plans = [cure.using(Caches.EMPTY if cure.caches is Caches.OFF else Caches.OFF)]
    if experiments.scope.compare:
        plans.append(cure.watching(Watch.EAGER))
    for outcome in experiments.run(plans):
        if outcome.failure and outcome.failure.ending is not Ending.TIMEOUT:
            raise InconclusiveError(
                f"a switch that seemed to cure the crash did not in a slightly different run ({outcome.failure})",
                "Memory is probably being corrupted, and the crash depends on where things lie.",
                "Run again with --only vectorization, --only fusion or --only lowering, to search one kind.",
            )


def outlives_the_caches(experiments: Experiments, top: FailingRun) -> bool:
    """Whether this is a crash that merely takes another form with the graph caches off."""
    return _may_be_corruption(top) and experiments.run([top.plan.using(Caches.OFF)])[0].failure is not None


def warn_of_caches(experiments: Experiments, top: FailingRun, causes: Sequence[Cause]) -> None:
    if _may_be_corruption(top) and any(cause.kind is Kind.CACHE for cause in causes):
        experiments.note(
            "A cache also changes where things lie in memory, which can hide a kernel's write out of bounds. "
            "If the crash comes back, run torchblame again."
        )


def _may_be_corruption(top: FailingRun) -> bool:
    return top.failure.ending is Ending.SIGNAL and not top.failure.compiling
