"""From a script to a diagnosis: the questions in the order that an expert would ask them."""

from collections.abc import Callable

from msgspec import structs

from torchblame.driver.investigate import proof, verdicts
from torchblame.driver.investigate.causes.proving import blame, trusting_no_fork
from torchblame.driver.investigate.causes.questions import OtherStageError
from torchblame.driver.investigate.experiments import Experiments, FailingRun, InconclusiveError
from torchblame.driver.investigate.findings import Notebook, Scope
from torchblame.driver.investigate.job import calls, held, replays, reruns, rounding, toolchain
from torchblame.driver.investigate.job.following import NoCureError, in_the_job
from torchblame.model.decisions.plan import AS_IT_IS, COMPARED
from torchblame.model.diagnosis import Diagnosis
from torchblame.model.failure import Ending
from torchblame.model.programs.capture import Capture
from torchblame.model.protocol.held import HoldLostError, NotHeldError
from torchblame.model.protocol.outcome import Outcome
from torchblame.model.protocol.probing import RefusedError, StoppedError

RESUME = "Run again with --resume to go on from here."
ALLOW = "Save a copy of those files if they matter, and run again with --resume --allow-writes."

Inquiry = Callable[[Experiments, Scope, Notebook], Diagnosis]
_DEAD_ENDS = (InconclusiveError, HoldLostError, proof.ForkDisagreesError)


def investigate(inquiry: Inquiry, experiments: Experiments, scope: Scope, notebook: Notebook) -> Diagnosis:
    """Always ends in a diagnosis, however the inquiry ends."""
    try:
        diagnosis = inquiry(experiments, scope, notebook)
    except InconclusiveError as stop:
        diagnosis = verdicts.inconclusive(notebook, str(stop), stop.advice)
    except StoppedError as stop:
        diagnosis = verdicts.inconclusive(notebook, str(stop), (ALLOW if isinstance(stop, RefusedError) else RESUME,))
    except KeyboardInterrupt:
        diagnosis = verdicts.inconclusive(notebook, "the search was interrupted", (RESUME,))
    return verdicts.completed(diagnosis, notebook, experiments)


def find_cause(experiments: Experiments, scope: Scope, notebook: Notebook) -> Diagnosis:
    """Runs the job, and searches the cheapest place that shows its failure: the held call, its capture, or reruns."""
    experiments.progress.question("Does the script fail as it is?")
    plan = COMPARED if scope.compare else AS_IT_IS
    first = notebook.first = experiments.run([plan], hold=True)[0]
    if first.failure is None:
        return _without_failure(experiments, first, scope)

    toolchain.rule_out(experiments, first)
    is_compilers = first.called_compile and first.failure.ending is not Ending.TIMEOUT
    if is_compilers and not scope.go_on and (not (first.held or first.capture) or replays.is_affordable(first, scope)):
        experiments.prober.stand_by()
    reason = "there is no capture of the wrong call" if first.failure.ending is Ending.WRONG else None
    while first.failure and (first.held or first.capture):
        try:
            return (_in_held_call if first.held else _in_capture)(experiments, first, scope, notebook)
        except OtherStageError:
            raise
        except _DEAD_ENDS as stop:
            notebook.forget_the_call(reason := str(stop))
            was_last_chance = not first.held or isinstance(stop, NoCureError)
            first = notebook.first = held.as_it_ended(experiments, first, hold=True)
            if was_last_chance:
                break
    if first.failure is None:
        return _without_failure(experiments, first, scope)
    notebook.capture = None
    if reason:
        notebook.notes.append(f"The search ran the whole script for each probe, because {reason}.")
        experiments.progress.tell(f"The search must run the whole script, because {reason}.")

    if own_fault := reruns.own_fault(experiments, first, notebook):
        return own_fault
    return trusting_no_fork(
        experiments,
        lambda: blame(experiments, reruns.reproduce(experiments, FailingRun(plan, first), notebook), scope, notebook),
    )


def cause_in(capture: Capture) -> Inquiry:
    """For a capture whose script is not at hand."""

    def inquiry(experiments: Experiments, scope: Scope, notebook: Notebook) -> Diagnosis:
        notebook.capture = capture
        return verdicts.fault(*calls.search(replays.as_call(experiments, capture), scope, notebook, in_fresh=True))

    return inquiry


def _without_failure(experiments: Experiments, first: Outcome, scope: Scope) -> Diagnosis:
    if first.void or not first.backends or not first.tally:
        raise nothing_to_chase(experiments, first)
    return rounding.healthy(first.tally, whole_callable=scope.whole_callable)


def _in_held_call(experiments: Experiments, first: Outcome, scope: Scope, notebook: Notebook) -> Diagnosis:
    """A resumed search that has no capture to go on with starts the job once more, and holds it anew."""
    notebook.capture = first.capture
    while True:
        try:
            found = held.search(experiments, first, scope, notebook)
            return found if isinstance(found, Diagnosis) else in_the_job(experiments, first, found, scope, notebook)
        except NotHeldError:
            if first.capture or (again := experiments.once_more(COMPARED, hold=True)).held is None:
                raise
            first = structs.replace(again, footprint=first.footprint)


def _in_capture(experiments: Experiments, first: Outcome, scope: Scope, notebook: Notebook) -> Diagnosis:
    assert first.capture is not None
    notebook.capture, call = first.capture, replays.as_call(experiments, first.capture)
    replays.confirm_early(experiments, call.experiments, first, scope)
    causes, _ = calls.search(call, scope, notebook, in_fresh=not replays.is_affordable(first, scope))
    return in_the_job(experiments, first, causes, scope, notebook)


def nothing_to_chase(experiments: Experiments, first: Outcome) -> InconclusiveError:
    if first.void:
        last_words = [f"Its output ends with: {line}" for line in first.output.strip().splitlines()[-1:]]
        return InconclusiveError(f"the first run proved nothing: {first.void}", *last_words)
    if not first.backends:
        did = (
            "calls torch.compile, but no graph was ever compiled"
            if first.called_compile
            else "never calls torch.compile"
        )
        return InconclusiveError(
            f"the script {did}, so there is nothing to examine",
            "Check that the compiled function is called, and that TORCHDYNAMO_DISABLE or the like is not set.",
            "A command must run a Python that has torchblame installed, without -I, -E or -S.",
        )
    return InconclusiveError(
        "the script passes, and none of its compiled calls was compared with eager",
        "Make it fail when the result is wrong, such as with torch.testing.assert_close against eager.",
        experiments.if_flaky,
    )
