"""Does flipping a setting cure it?"""

from collections.abc import Sequence
from dataclasses import replace

from torchblame.driver.investigate.causes.ladder import stage_of
from torchblame.driver.investigate.experiments import Experiments, FailingRun
from torchblame.driver.investigate.findings import Cause, Scope
from torchblame.driver.search.answer import Answer
from torchblame.driver.search.minimise import smallest_cure
from torchblame.model.decisions.decision import Kind, Stage
from torchblame.model.decisions.plan import Rung
from torchblame.model.decisions.settings import SETTINGS, Setting, settings_in

_STAGES = {"inductor": Stage.INDUCTOR, "functorch": Stage.AOT_AUTOGRAD, "dynamo": Stage.DYNAMO, "fx": Stage.DYNAMO}
_HARMLESS = {setting.id: setting for setting in SETTINGS if setting.explains}


def harmless_difference(experiments: Experiments, scene: FailingRun) -> Cause | None:
    """Settings that make the script's own check pass by rounding, or drawing numbers, as eager does."""
    experiments.progress.question("Is it only rounding, or another random stream?")
    return _cure(experiments, scene, [_HARMLESS[d.id] for d in scene.decisions(Kind.SETTING) if d.id in _HARMLESS])


def explanation(cause: Cause) -> str:
    return ", and ".join(_HARMLESS[decision.id].explains for decision in cause.decisions)


def statements(ids: tuple[str, ...]) -> str:
    return "; ".join(setting.decision().detail for setting in settings_in(ids))


def guilty_settings(experiments: Experiments, scene: FailingRun, scope: Scope) -> Cause | None:
    experiments.progress.question("Does a setting cure it?")
    return _cure(experiments, scene, _candidates(experiments, scene, scope))


def with_settings_needed(experiments: Experiments, cause: Cause, scope: Scope) -> tuple[Cause, tuple[str, ...]]:
    """Looks for settings that cure the witness, and returns their ids.

    One that leaves the culprit in place is a further condition of the failure. One that takes the culprit away is
    merely a blunter switch for it.
    """
    # Dynamo's settings rename the graphs, after which the witness would have everything off.
    candidates = [s for s in _candidates(experiments, cause.witness, scope) if _STAGES[s.namespace] is not Stage.DYNAMO]
    experiments.progress.question("Does a setting cure it too?")
    found = _cure(experiments, cause.witness, candidates)
    if found is None:
        return cause, ()
    still_made = {decision.id for decision in experiments.run([found.control])[0].decisions}
    if cause.decisions[0].id in still_made:
        cause = replace(cause, conditions=(*cause.conditions, *found.decisions))
    return cause, found.ids


def _candidates(experiments: Experiments, scene: FailingRun, scope: Scope) -> list[Setting]:
    offered = settings_in(tuple(decision.id for decision in scene.decisions(Kind.SETTING)))
    below_inductor = scene.plan.rung not in (Rung.FULL, Rung.INDUCTOR)
    table = [
        setting
        for setting in offered
        if not (below_inductor and setting.namespace == "inductor")
        and not (setting.id in _HARMLESS and scene.failure.could_be_a_check)
    ]
    extra = [setting for setting in scope.extra_settings if setting.id not in scene.plan.off]
    both = [*extra, *(setting for setting in table if setting.name not in {own.name for own in extra})]
    return [setting for setting in both if experiments.can_retrace or _STAGES[setting.namespace] is not Stage.DYNAMO]


def _cure(experiments: Experiments, scene: FailingRun, settings: Sequence[Setting]) -> Cause | None:
    ids = smallest_cure(
        [setting.id for setting in settings],
        experiments.asker(scene, scene.plan.without),
        width=experiments.width,
        narrowed=experiments.progress.suspects,
    )
    if ids is None:
        if (
            settings
            and experiments.answer(scene, scene.plan.without(setting.id for setting in settings)) is Answer.FAILS
        ):
            experiments.settings_tried.update({s.id: False for s in settings if s.id not in experiments.settings_tried})
        return None
    experiments.settings_tried.update(dict.fromkeys(ids, True))
    found = settings_in(ids)
    # A setting of a later stage cannot be what an earlier stage got wrong, but one of an earlier stage can be.
    stage = _STAGES[found[0].namespace] if scene.plan.rung is Rung.FULL else stage_of(scene)
    return Cause(tuple(setting.decision() for setting in found), stage, scene, (scene.plan.without(ids),))
