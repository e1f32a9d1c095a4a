"""The questions about a kernel's fault on the GPU, which comes to light late and leaves nothing to hold or save."""

from msgspec import structs

from torchblame.driver.investigate.experiments import Experiments
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.driver.investigate.findings import Findings
from torchblame.driver.search.answer import Answer
from torchblame.model.decisions.plan import Caches, Plan, Watch
from torchblame.model.failure import Failure


def captured_in_time(experiments: Experiments, run: FailingRun) -> FailingRun | None:
    """Starts the job once more, and captures the fatal call before it is made. Returns the run with that capture."""
    fatal = run.outcome.fatal_call
    if fatal is None or run.outcome.capture:
        return None
    experiments.progress.question(f"Does the GPU fault again in call {fatal.call} of {fatal.function}?")
    plan = structs.replace(run.plan, capture_before=fatal, until=(fatal.function, fatal.call))
    again = experiments.run([plan], hold=True)[0]
    if again.capture is None or run.judge(plan, again) is not Answer.FAILS:
        for note in again.notes:
            experiments.note(note)
        return None
    first = structs.replace(run.outcome, capture=again.capture)
    experiments.record(Findings(first))
    return FailingRun(run.plan, first)


def placing(plan: Plan, failure: Failure) -> Plan:
    """Returns the plan, with a wait after each kernel if the failure is a fault on the GPU."""
    return plan.watching(Watch.LAUNCHES) if failure.on_device else plan


def faulting_kernel(experiments: Experiments, run: FailingRun) -> None:
    """Finds the kernel that faults in a run of the whole script, as a hint for the search."""
    if not run.failure.on_device or run.plan.caches is not Caches.OFF:
        return
    experiments.progress.question("In which kernel does the GPU fault?")
    plan = placing(run.plan, run.failure)
    outcome = experiments.run([plan])[0]
    if run.judge(plan, outcome) is Answer.FAILS:
        experiments.kernels = outcome.kernels
        experiments.record(Findings(kernels=outcome.kernels))
