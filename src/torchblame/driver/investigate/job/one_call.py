"""Does one call show the failure? That is the cheapest place to search: the held call, or else its capture."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from msgspec import structs

from torchblame.driver.investigate.causes.ladder import OtherStageError
from torchblame.driver.investigate.experiments import Experiments
from torchblame.driver.investigate.explanation import Conclusion
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.driver.investigate.findings import Findings
from torchblame.driver.investigate.job import calls, held, replays, rounding
from torchblame.driver.investigate.job.following import NoCureError, in_the_job
from torchblame.driver.investigate.proof import DEAD_ENDS
from torchblame.model.decisions.plan import COMPARED
from torchblame.model.diagnosis import Diagnosis
from torchblame.model.protocol.held import NotHeldError
from torchblame.model.protocol.outcome import Outcome


def in_held_job(experiments: Experiments, run: FailingRun) -> Conclusion | FailingRun:
    """Searches each call at which the job is held. If none leads to a cause, returns the run as the job ended it."""
    first = run.outcome
    while first.failure and first.held and not isinstance(experiments.findings.dead_end, NoCureError):
        if conclusion := _unless_dead_end(experiments, partial(_in_held_call, experiments, first)):
            return conclusion
        first = held.as_it_ended(experiments, first, hold=True)
        experiments.record(Findings(first))
    return FailingRun(run.plan, first) if first.failure else rounding.without_failure(experiments, first)


def in_capture(experiments: Experiments, run: FailingRun) -> Conclusion | None:
    first, capture = run.outcome, run.outcome.capture
    if capture is None or isinstance(experiments.findings.dead_end, NoCureError):
        return None

    def search() -> Conclusion:
        call = replays.as_call(experiments, capture)
        replays.confirm_early(experiments, call.experiments, first)
        found = calls.search(call, in_fresh=not replays.is_affordable(first, experiments.scope))
        return in_the_job(experiments, first, replace(found, capture=capture))

    return _unless_dead_end(experiments, search)


def _in_held_call(experiments: Experiments, first: Outcome) -> Conclusion:
    """Searches the held call. A resumed search that has no capture starts the job once more, and holds it anew."""
    capture = first.capture
    while True:
        try:
            found = held.search(experiments, first)
            if isinstance(found, Diagnosis):
                return found
            is_of_export = found.on_the_call is not None and found.on_the_call.exports_again
            return in_the_job(experiments, first, found if is_of_export else replace(found, capture=capture))
        except NotHeldError:
            if first.capture or (again := experiments.hold_anew(COMPARED)).held is None:
                raise
            first = structs.replace(again, footprint=first.footprint)


def _unless_dead_end(experiments: Experiments, search: Callable[[], Conclusion]) -> Conclusion | None:
    try:
        return search()
    except OtherStageError:
        raise
    except DEAD_ENDS as stop:
        experiments.forget_the_call(stop)
        return None
