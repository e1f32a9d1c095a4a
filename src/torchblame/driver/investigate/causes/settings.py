"""Does flipping a setting cure it?"""

from collections.abc import Sequence

from torchblame.driver.investigate.causes.ladder import stage_of
from torchblame.driver.investigate.experiments import Experiments
from torchblame.driver.investigate.explanation import Cause
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.driver.search.answer import Answer
from torchblame.driver.search.minimise import smallest_cure
from torchblame.model.decisions.kinds import Kind, Stage
from torchblame.model.decisions.plan import Rung
from torchblame.model.decisions.settings import SETTINGS, Setting, settings_in

_STAGES = {"inductor": Stage.INDUCTOR, "functorch": Stage.AOT_AUTOGRAD, "dynamo": Stage.DYNAMO, "fx": Stage.DYNAMO}
_HARMLESS = {setting.id: setting for setting in SETTINGS if setting.explains}


def harmless_difference(experiments: Experiments, run: FailingRun) -> Cause | None:
    """Finds settings that make the script's own check pass by rounding, or drawing numbers, as eager does."""
    experiments.progress.question("Is it only rounding, or another random stream?")
    return _cure(experiments, run, [_HARMLESS[d.id] for d in run.decisions(Kind.SETTING) if d.id in _HARMLESS])


def explanation(cause: Cause) -> str:
    return ", and ".join(_HARMLESS[decision.id].explains for decision in cause.decisions)


def guilty_settings(experiments: Experiments, run: FailingRun) -> Cause | None:
    experiments.progress.question("Does a setting cure it?")
    return _cure(experiments, run, _candidates(experiments, run))


def with_settings_needed(experiments: Experiments, cause: Cause) -> tuple[Cause, tuple[str, ...]]:
    """Looks for settings that cure the witness, and returns their ids.

    One that leaves the culprit in place is a further condition of the failure. One that takes the culprit away is
    merely a blunter switch for it.
    """
    # Dynamo's settings rename the graphs, after which the witness would have everything off.
    candidates = [s for s in _candidates(experiments, cause.witness) if _STAGES[s.namespace] is not Stage.DYNAMO]
    experiments.progress.question("Does a setting cure it too?")
    found = _cure(experiments, cause.witness, candidates)
    if found is None:
        return cause, ()
    still_made = {decision.id for decision in experiments.run([found.control])[0].decisions}
    if cause.decisions[0].id in still_made:
        cause = cause.needing(found.decisions)
    return cause, found.ids


def _candidates(experiments: Experiments, run: FailingRun) -> list[Setting]:
    offered = settings_in(tuple(decision.id for decision in run.decisions(Kind.SETTING)))
    below_inductor = run.plan.rung not in (Rung.FULL, Rung.INDUCTOR)
    table = [
        setting
        for setting in offered
        if not (below_inductor and setting.namespace == "inductor")
        and not (setting.id in _HARMLESS and run.failure.could_be_a_check)
    ]
    extra = [setting for setting in experiments.scope.extra_settings if setting.id not in run.plan.off]
    both = [*extra, *(setting for setting in table if setting.name not in {own.name for own in extra})]
    return [setting for setting in both if experiments.can_retrace or _STAGES[setting.namespace] is not Stage.DYNAMO]


def _cure(experiments: Experiments, run: FailingRun, settings: Sequence[Setting]) -> Cause | None:
    ids = smallest_cure(
        [setting.id for setting in settings],
        experiments.asker(run, run.plan.without),
        width=experiments.width,
        narrowed=experiments.progress.suspects,
    )
    if ids is None:
        if settings and experiments.answer(run, run.plan.without(setting.id for setting in settings)) is Answer.FAILS:
            experiments.settings_tried.update({s.id: False for s in settings if s.id not in experiments.settings_tried})
        return None
    experiments.settings_tried.update(dict.fromkeys(ids, True))
    found = settings_in(ids)
    # A setting of a later stage cannot be what an earlier stage got wrong, but one of an earlier stage can be.
    stage = _STAGES[found[0].namespace] if run.plan.rung is Rung.FULL else stage_of(run)
    return Cause(tuple(setting.decision() for setting in found), stage, run, (run.plan.without(ids),))
