"""Does it need a size or a number to be symbolic, or two sizes to share a symbol?"""

from torchblame.driver.investigate.causes.layers import search_layer
from torchblame.driver.investigate.experiments import Experiments
from torchblame.driver.investigate.explanation import Cause
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.driver.search.answer import Answer
from torchblame.model.decisions.decision import namesakes_id
from torchblame.model.decisions.kinds import Kind, Trait

SYMBOLS = (Kind.DUCK_SIZING, Kind.SHAPE)
"""Static sizes cannot share a symbol either, so duck sizing is the narrower explanation."""


def guilty_shapes(experiments: Experiments, run: FailingRun) -> Cause | None:
    """Finds the symbols that it needs. They change the ids of all later decisions, so the plan must name none."""
    kinds = [kind for kind in SYMBOLS if experiments.scope.includes(kind) and run.decisions(kind)]
    if not kinds:
        return None
    experiments.progress.question("Does it need dynamic shapes?")
    for kind, answer in zip(kinds, experiments.answers(run, [run.plan.only([kind]) for kind in kinds]), strict=True):
        if answer is Answer.PASSES and (cause := search_layer(experiments, run, (kind,))[0]):
            return cause
    return None


def with_shapes_needed(experiments: Experiments, whole: FailingRun, cause: Cause) -> Cause:
    """Adds the symbols without which the whole run passes."""
    kinds = {decision.kind for decision in cause.decisions}
    if all(kind.has(Trait.COMPUTES_OPS) for kind in kinds) and whole.decisions(*SYMBOLS):
        # Each set of shapes makes new kernels, so no other op is lowered. Unlike an id, a name survives the change.
        alone = whole.plan.only(kinds, map(namesakes_id, cause.decisions))
        whole = experiments.failing_run(alone) if experiments.answer(whole, alone) is Answer.FAILS else whole
    found = guilty_shapes(experiments, whole)
    return cause.needing(found.decisions) if found else cause
