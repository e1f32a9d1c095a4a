"""Does it need a size or a number to be symbolic, or two sizes to share a symbol?"""

from dataclasses import replace

from torchblame.driver.investigate.causes.layers import search_layer
from torchblame.driver.investigate.experiments import Experiments, FailingRun
from torchblame.driver.investigate.findings import Cause, Scope
from torchblame.driver.search.answer import Answer
from torchblame.model.decisions.decision import Kind, namesakes_id

KINDS = (Kind.DUCK_SIZING, Kind.SHAPE)
"""Static sizes cannot share a symbol either, so duck sizing is the narrower explanation."""


def guilty_shapes(experiments: Experiments, scene: FailingRun, scope: Scope) -> Cause | None:
    """Shapes change Dynamo's graphs and so the ids of all later decisions. The scene must not name any of those."""
    kinds = [kind for kind in KINDS if scope.includes(kind) and scene.decisions(kind)]
    if not kinds:
        return None
    experiments.progress.question("Does it need dynamic shapes?")
    for kind, answer in zip(
        kinds, experiments.answers(scene, [scene.plan.only([kind]) for kind in kinds]), strict=True
    ):
        if answer is Answer.PASSES and (cause := search_layer(experiments, scene, (kind,))[0]):
            return cause
    return None


def with_shapes_needed(experiments: Experiments, whole: FailingRun, cause: Cause, scope: Scope) -> Cause:
    kinds = {decision.kind for decision in cause.decisions}
    if kinds == {Kind.LOWERING} and whole.decisions(*KINDS):
        # Each set of shapes makes new kernels, so no other op is lowered. Unlike an id, a name survives the change.
        alone = whole.plan.only(kinds, map(namesakes_id, cause.decisions))
        whole = experiments.scene(alone) if experiments.answer(whole, alone) is Answer.FAILS else whole
    found = guilty_shapes(experiments, whole, scope)
    return replace(cause, conditions=(*cause.conditions, *found.decisions)) if found else cause
