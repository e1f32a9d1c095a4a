"""From a proven fault to a repro that has been checked in fresh processes."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import structs

from torchblame.debug_log import swallowed
from torchblame.driver.investigate.experiments import Experiments
from torchblame.driver.investigate.explanation import Cause, Explanation, cured
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.driver.investigate.job.calls import is_same
from torchblame.driver.repro import source, tuning
from torchblame.driver.repro.call import CallReduction
from torchblame.driver.repro.shrinking import NoReproError, OutOfTimeError, Shrinker, Test, outlasting_edits
from torchblame.model.decisions.plan import AS_IT_IS, UNCOMPILED, Caches, Plan
from torchblame.model.diagnosis import Diagnosis, Repro
from torchblame.model.environment import as_statements, steering_variables
from torchblame.model.failure import Ending, Failure
from torchblame.model.front_ends import FrontEnd
from torchblame.model.programs.program import Program
from torchblame.model.programs.script import in_docstring
from torchblame.model.protocol.outcome import Outcome
from torchblame.model.protocol.probing import Request, StoppedError, Variant
from torchblame.model.results import REPRO
from torchblame.model.workload import Form

DEFAULT_SECONDS = 120.0
_LAST_CHECKS = 30.0
"""What is held back from the user's budget, so that the best result can still be checked."""
_SLOWEST_SCRIPT = 60.0
_UNCACHED = Plan(caches=Caches.EMPTY)


@dataclass(frozen=True)
class Reduced:
    repro: Repro
    variant: Variant
    failure: Failure | None
    """How it failed in a fresh process, if there was time to see."""

    @property
    def text(self) -> str:
        return self.variant.script

    @property
    def data(self) -> Path | None:
        return next((Path(file) for _, file in self.variant.beside), None)


@dataclass(frozen=True)
class _Task:
    experiments: Experiments
    top: FailingRun
    cause: Cause
    plan: Plan
    front_end: FrontEnd
    deadline: float

    def title(self, front_end: FrontEnd) -> str:
        return in_docstring(f"Fails under {front_end.value}, and passes without it. Culprit: {self.cause}.")


def reduce(
    experiments: Experiments, found: Explanation, diagnosis: Diagnosis, scratch: Path, seconds: float
) -> Reduced:
    """Returns the smallest repro that time allows, even after a first Ctrl-C. Raises NoReproError if there is none."""
    top, causes, first = found.run, found.causes, experiments.findings.first
    deadline = time.monotonic() + min(seconds, experiments.prober.seconds_left - _LAST_CHECKS)
    plan = structs.replace(cured(top, causes[1:]), watch=(), until=None)
    task = _Task(experiments, top, causes[0], plan, diagnosis.front_end, deadline)
    why = "no captured call shows the failure"
    if found.capture:
        try:
            return _from_call(task, found.capture.program, scratch)
        except NoReproError as error:
            if first is None or time.monotonic() > deadline or experiments.findings.interrupted:
                raise
            why = str(error)
    try:
        return _from_script(task, _lone_script(first, diagnosis))
    except NoReproError as error:
        raise NoReproError(f"{why}, and {error}") from error


def _from_call(task: _Task, program: Program, scratch: Path) -> Reduced:
    experiments, top = task.experiments, task.top
    judged = structs.replace(task.plan, watch=top.plan.watch) if top.failure.ending is Ending.WRONG else None
    test = Test(task.plan, task.cause, partial(_is_like, top.failure), judged)
    call = CallReduction(experiments, test, program, scratch, task.deadline)
    finished = _shrink(task, call.shrinker, lambda: call.shrink(top.outcome.tally.fault if top.outcome.tally else None))
    if (own := program.front_end) is not FrontEnd.COMPILE:
        try:
            return _checked(experiments, test, *call.finished(task.title(own), own), finished)
        except NoReproError:
            swallowed(f"trying the repro through {own.value}")
    return _checked(experiments, test, *call.finished(task.title(FrontEnd.COMPILE), FrontEnd.COMPILE), finished)


def _from_script(task: _Task, path: Path) -> Reduced:
    experiments, text, devices = task.experiments, source.read_script(path), task.top.outcome.devices
    plan = outlasting_edits(task.plan, task.cause)
    # The script's own check must do what the comparison with eager did.
    outcome = experiments.run_each([(source.variant_of(text, path, devices, text, 2 * _SLOWEST_SCRIPT), plan)])[0]
    if outcome.failure is None or outcome.failure.ending is Ending.TIMEOUT:
        raise NoReproError("the script has no check of its own that fails")
    test, timeout = Test(plan, task.cause, partial(_is_like, outcome.failure)), _SLOWEST_SCRIPT + 2 * outcome.seconds
    shrinker = Shrinker[str](
        experiments, test, lambda each: source.variant_of(each, path, devices, text, timeout), task.deadline
    )

    def shrink() -> None:
        experiments.progress.question("How small can the script get?")
        if not shrinker.first([text]):
            raise NoReproError("a copy of the script does not fail in the same way")
        shrinker.exhaust([source.earlier_returns, source.fewer_statements, source.simpler_expressions])

    finished = _shrink(task, shrinker, shrink)
    whole = "\n".join([*as_statements(steering_variables()), shrinker.best or text])
    variant = Variant(source.tidied(whole, task.title(task.front_end)), REPRO, devices=devices, is_the_job=True)
    return _checked(experiments, test, variant, None, finished)


def _shrink(task: _Task, shrinker: Shrinker[Any], shrink: Callable[[], None]) -> bool:
    """Runs the reduction, and returns whether it went on to the end."""
    try:
        shrink()
    except (OutOfTimeError, StoppedError, KeyboardInterrupt) as stop:
        task.experiments.record_stop(stop)
        if shrinker.best is None:
            raise NoReproError("the reduction was stopped before it had a first result") from stop
        if task.experiments.findings.interrupted:
            task.experiments.progress.tell("Checking the smallest repro so far. Interrupt again to skip that.")
        return False
    return True


def _lone_script(first: Outcome | None, diagnosis: Diagnosis) -> Path:
    """Returns the path of the user's script. Raises NoReproError if it may not be shrunk."""
    workload = diagnosis.workload
    assert workload is not None and first is not None
    if workload.form is not Form.SCRIPT or workload.args:
        raise NoReproError("the workload is not one script with no arguments")
    if diagnosis.replay and not diagnosis.replay.confirmed:
        raise NoReproError("the script itself is shrunk only if it may be started again, which --confirm allows")
    if first.seconds > _SLOWEST_SCRIPT:
        raise NoReproError("the script is too slow to shrink")
    return Path(workload.cwd, workload.target)


def _is_like(original: Failure, failure: Failure) -> bool:
    """Whether a repro fails as the original did. A wrong result becomes a failed comparison, in any wording."""
    if original.ending is Ending.WRONG or original.is_comparison:
        return failure.is_comparison
    return is_same(failure, original)


def _checked(experiments: Experiments, test: Test, variant: Variant, ops: int | None, finished: bool) -> Reduced:
    """Returns the repro, once it has failed compiled and passed uncompiled in fresh processes, or time is up."""
    experiments.progress.question("Does the repro hold in a fresh process?")
    name, failure = experiments.prober.name_of(variant), None
    # Only an undisturbed run lets autotuning choose.
    plan = AS_IT_IS.cleared() if tuning.same_winner(test.cause.decisions, test.cause.conditions) else _UNCACHED
    try:
        for attempt in range(experiments.repeat):
            requests = [Request(plan, attempt, True, name), Request(UNCOMPILED, 0, True, name)]
            compiled, plain = experiments.prober.run(requests)
            if not compiled.passed:
                break
        if not plain.passed or compiled.failure is None or not test.is_same(compiled.failure):
            raise NoReproError("the smallest failing script did not behave in the same way in a fresh process")
        failure = compiled.failure
    except (StoppedError, KeyboardInterrupt):
        swallowed("checking the repro")
    lines = sum(bool(line.strip()) for line in variant.script.splitlines())
    data = next((name for name, _ in variant.beside), None)
    return Reduced(Repro(lines, ops, data, failure is not None, finished), variant, failure)
