"""Does flipping a setting cure it?"""

from collections.abc import Sequence

from torchblame.driver.investigate.causes.ladder import stage_of
from torchblame.driver.investigate.experiments import Experiments
from torchblame.driver.investigate.explanation import Cause
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.driver.search.answer import Answer
from torchblame.driver.search.minimise import smallest_cure
from torchblame.model.decisions.decision import Decision
from torchblame.model.decisions.kinds import Kind, Stage, Trait
from torchblame.model.decisions.plan import Rung, Watch
from torchblame.model.decisions.settings import SETTINGS, Setting, settings_in

_STAGES = {"inductor": Stage.INDUCTOR, "functorch": Stage.AOT_AUTOGRAD, "dynamo": Stage.DYNAMO, "fx": Stage.DYNAMO}
_IN_THE_TABLE = {setting.id for setting in SETTINGS}
_NAME_NO_MECHANISM = (Kind.OP, Kind.GRAPH, Kind.DIRECTION, Kind.STATEMENT, Kind.FUNCTION)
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


def with_settings_found(experiments: Experiments, whole: FailingRun, cause: Cause) -> Cause:
    """Adds as a need a setting from outside the table that cures the whole run.

    Undoing the script's own changes costs one probe, if it made any. The settings that the compiler reads cost two,
    and are tried only for a cause that says where the failure is and not why.
    """
    if whole.outcome.failure is None:
        return cause
    cause = with_changes_needed(experiments, whole, cause)
    if not _lacks_a_setting(experiments, cause) or cause.kind not in _NAME_NO_MECHANISM or cause.blamed:
        return cause
    experiments.progress.question("Does any other setting that the compiler reads cure it?")
    read = experiments.run([whole.plan.watching(Watch.SETTINGS)])[0].of(Kind.SETTING)
    flips = [each for each in read if not each.is_foreign and each.id not in _IN_THE_TABLE]
    return cause.needing(_curing(experiments, whole, flips))


def with_changes_needed(experiments: Experiments, whole: FailingRun, cause: Cause, stage: Stage | None = None) -> Cause:
    """Adds as a need the script's own changes to settings, or to those of one stage, without which the run passes."""
    if not _lacks_a_setting(experiments, cause) or not (changed := changed_by_the_script(whole, stage)):
        return cause
    experiments.progress.question("Does it need a setting that the script changed?")
    return cause.needing(_curing(experiments, whole, changed))


def _lacks_a_setting(experiments: Experiments, cause: Cause) -> bool:
    has_one = any(each.kind.has(Trait.CONFIGURES) for each in (*cause.decisions, *cause.conditions))
    return experiments.scope.includes(Kind.SETTING) and not has_one and not cause.kind.has(Trait.SELF_SUFFICIENT)


def changed_by_the_script(run: FailingRun, stage: Stage | None = None) -> list[Decision]:
    changed = [each for each in run.decisions(Kind.SETTING) if each.is_foreign]
    return [each for each in changed if stage in (None, _stage(each))]


def _stage(flip: Decision) -> Stage:
    return _STAGES[settings_in((flip.id,))[0].namespace]


def _curing(experiments: Experiments, run: FailingRun, flips: Sequence[Decision]) -> list[Decision]:
    """Returns the fewest flips that cure the run. If all together break it in another way, each stage's go alone."""
    by_id = {each.id: each for each in flips if experiments.can_retrace or _stage(each) is not Stage.DYNAMO}
    if not by_id:
        return []
    groups = [list(by_id)]
    if experiments.answer(run, run.plan.without(by_id)) is Answer.OTHER:
        groups = [[id for id in by_id if _stage(by_id[id]) is stage] for stage in dict.fromkeys(_STAGES.values())]
    for group in filter(None, groups):
        answer = experiments.answer(run, run.plan.without(group))
        if answer is Answer.FAILS:
            experiments.settings_tried.update({id: False for id in group if id not in experiments.settings_tried})
        if answer is Answer.PASSES and (cure := _cure(experiments, run, settings_in(tuple(group)))):
            return [by_id[id] for id in cure.ids]
    return []


def _candidates(experiments: Experiments, run: FailingRun) -> list[Setting]:
    ids = {decision.id for decision in run.decisions(Kind.SETTING)}
    offered = [setting for setting in SETTINGS if setting.id in ids]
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
