"""From a script to a diagnosis: the questions about the job, in the order that an expert would ask them."""

from collections.abc import Callable
from dataclasses import replace

from torchblame.driver.investigate import verdicts
from torchblame.driver.investigate.experiments import Experiments, InconclusiveError
from torchblame.driver.investigate.explanation import Conclusion, Explanation
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.driver.investigate.findings import Findings
from torchblame.driver.investigate.job import (
    calls,
    device,
    one_call,
    replays,
    reruns,
    rounding,
    toolchain,
    whole_script,
)
from torchblame.driver.investigate.loop import Question, first_conclusion
from torchblame.model.decisions.plan import AS_IT_IS, COMPARED
from torchblame.model.diagnosis import Diagnosis
from torchblame.model.failure import Ending
from torchblame.model.programs.capture import Capture
from torchblame.model.protocol.probing import RefusedError, StoppedError

JOB: tuple[Question[Conclusion], ...] = (
    Question(toolchain.rule_out),
    Question(one_call.in_held_job),
    Question(device.captured_in_time),
    Question(one_call.in_capture),
    Question(whole_script.announced),
    Question(reruns.own_fault),
    Question(whole_script.by_rerunning),
)

RESUME = "Run again with --resume to go on from here."
ALLOW = "Save a copy of those files if they matter, and run again with --resume --allow-writes."

Inquiry = Callable[[Experiments], Conclusion]


def investigate(inquiry: Inquiry, experiments: Experiments) -> tuple[Diagnosis, Explanation | None]:
    """Returns a diagnosis, however the inquiry ends, and for a fault its explanation."""
    conclusion: Conclusion
    try:
        conclusion = inquiry(experiments)
    except InconclusiveError as stop:
        conclusion = verdicts.inconclusive(experiments.findings, str(stop), stop.advice)
    except StoppedError as stop:
        advice = ALLOW if isinstance(stop, RefusedError) else RESUME
        conclusion = verdicts.inconclusive(experiments.findings, str(stop), (advice,))
    except KeyboardInterrupt:
        conclusion = verdicts.inconclusive(experiments.findings, "the search was interrupted", (RESUME,))
    return verdicts.completed(conclusion, experiments), conclusion if isinstance(conclusion, Explanation) else None


def find_cause(experiments: Experiments) -> Conclusion:
    """Runs the job, and if it fails puts the questions to that run."""
    experiments.progress.question("Does the script fail as it is?")
    scope, plan = experiments.scope, COMPARED if experiments.scope.compare else AS_IT_IS
    first = experiments.run([plan], hold=True)[0]
    experiments.record(Findings(first))
    if first.failure is None:
        return rounding.without_failure(experiments, first)
    is_compilers = first.called_compile and first.failure.ending is not Ending.TIMEOUT
    if is_compilers and not scope.go_on and (not (first.held or first.capture) or replays.is_affordable(first, scope)):
        experiments.prober.stand_by()
    return first_conclusion(JOB, experiments, FailingRun(plan, first))


def cause_in(capture: Capture) -> Inquiry:
    """Returns the inquiry into a capture whose script is not at hand."""
    return lambda experiments: replace(
        calls.search(replays.as_call(experiments, capture), in_fresh=True), capture=capture
    )
