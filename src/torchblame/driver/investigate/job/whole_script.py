"""The questions for a failure that no single call shows. Each probe runs the whole script."""

from functools import partial

from torchblame.driver.investigate.causes.proving import proven, trusting_no_fork, with_places
from torchblame.driver.investigate.experiments import Experiments
from torchblame.driver.investigate.explanation import Conclusion, Explanation
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.driver.investigate.job import device, reruns, rounding
from torchblame.driver.investigate.loop import Question, first_conclusion
from torchblame.model.failure import Ending


def announced(experiments: Experiments, run: FailingRun) -> None:
    """Tells the user why the search has come to this, if one call might have been expected to do."""
    uncaptured = "there is no capture of the wrong call" if run.failure.ending is Ending.WRONG else None
    if reason := experiments.findings.dead_end or uncaptured:
        experiments.note(f"The search ran the whole script for each probe, because {reason}.")
        experiments.progress.tell(f"The search must run the whole script, because {reason}.")


def _guilty_decisions(experiments: Experiments, run: FailingRun) -> Explanation:
    return proven(experiments, run).with_each(partial(with_places, experiments))


WHOLE_SCRIPT: tuple[Question[Conclusion], ...] = (
    Question(reruns.stale_entry),
    Question(rounding.wrong_on_a_closer_look),
    Question(rounding.expected_difference),
    Question(device.faulting_kernel),
    Question(_guilty_decisions),
)


def by_rerunning(experiments: Experiments, run: FailingRun) -> Conclusion:
    questions = (Question[Conclusion](reruns.reproduce), *WHOLE_SCRIPT)
    return trusting_no_fork(experiments, lambda: first_conclusion(questions, experiments, run))
