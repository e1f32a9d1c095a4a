"""Has the program run into a limit of torch's design? Then no op is guilty, though leaving one out may get round it."""

from torchblame.driver.investigate.causes.ladder import stage_of
from torchblame.driver.investigate.causes.locate import guilty_ops
from torchblame.driver.investigate.experiments import Experiments
from torchblame.driver.investigate.explanation import Cause
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.driver.search.minimise import smallest_cure
from torchblame.model.decisions.decision import Decision
from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import Rung
from torchblame.model.decisions.settings import parse_setting


def met_in_silence(experiments: Experiments, run: FailingRun) -> Cause | None:
    """Blames a limit that the program was seen to run into, if getting round that alone cures it."""
    if run.failure.compiling or not (met := run.decisions(Kind.LIMIT)):
        return None
    experiments.progress.question("Is it a limit of torch's design?")
    return cured_by(experiments, run, met)


def named_by_the_error(experiments: Experiments, run: FailingRun) -> Cause | None:
    """Finds the narrowest way round a limit that the error names. `Cause.blamed` puts the limit in its place.

    For code that Dynamo cannot trace, that way is left to the questions that find the statement.
    """
    limit, in_dynamo = run.failure.limit, run.plan.rung is Rung.DYNAMO
    if limit is None or (in_dynamo and not limit.is_whole):
        return None
    experiments.progress.question("What gets round that limit of torch's design?")
    if limit.setting and (cause := cured_by(experiments, run, [parse_setting(limit.setting).decision()])):
        return cause
    if not limit.is_whole and (cause := guilty_ops(experiments, run)):
        return cause
    return cured_by(experiments, run, run.decisions(Kind.FUNCTION if in_dynamo else Kind.GRAPH))


def cured_by(experiments: Experiments, run: FailingRun, suspects: list[Decision]) -> Cause | None:
    """Returns the fewest of the suspects that cure the run by being off, with everything else as it is."""
    by_id = {decision.id: decision for decision in suspects}
    ids = smallest_cure(list(by_id), experiments.asker(run, run.plan.without), width=experiments.width)
    if ids is None:
        return None
    # All must be off, which makes the rest the first's like and not its companions.
    return Cause((by_id[ids[0]],), stage_of(run), run, (run.plan.without(ids),), alike=ids[1:], is_foretold=True)
