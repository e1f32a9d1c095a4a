"""At which stage does the failure enter?"""

from collections.abc import Callable
from itertools import takewhile

from torchblame.driver.investigate.experiments import Experiments, InconclusiveError
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.driver.investigate.findings import Findings
from torchblame.driver.investigate.verdicts import entry_sentence
from torchblame.model.decisions.kinds import Kind, Stage
from torchblame.model.decisions.plan import Rung
from torchblame.model.front_ends import NO_BACKEND
from torchblame.model.protocol.outcome import Outcome


class OtherStageError(InconclusiveError):
    """The failure enters at a stage that the user has ruled out."""


def failing_at(rung: Rung) -> Callable[[Experiments, FailingRun], FailingRun | None]:
    """Returns the question whether the failure shows on this rung, and on all those above it."""

    def ask(experiments: Experiments, top: FailingRun) -> FailingRun | None:
        failing, is_certain = _descend(experiments, top)
        # Within compiled autograd's graph, any stage is that one.
        is_met = top.needs and experiments.scope.stage is Stage.COMPILED_AUTOGRAD
        wanted, entry = None if is_met else experiments.scope.stage, stage_of(failing[0])
        if is_certain:
            experiments.record(Findings(stage=entry))
            experiments.tell_once(entry_sentence(entry))
            require_stage(entry, wanted)
        return next((run for run in failing if run.plan.rung is rung and _is_wanted(stage_of(run), wanted)), None)

    return ask


def require_stage(entry: Stage | None, wanted: Stage | None) -> None:
    if wanted and not _is_wanted(entry, wanted):
        raise OtherStageError(
            f"the failure enters at {entry.value if entry else 'the custom backend'}, not at {wanted.value}",
            "Run again without --stage.",
        )


def _is_wanted(stage: Stage | None, wanted: Stage | None) -> bool:
    # The partitioner belongs to AOTAutograd, and some decompositions come with it, so these two overlap.
    return wanted in (None, stage or Stage.INDUCTOR) or {stage, wanted} == {Stage.AOT_AUTOGRAD, Stage.DECOMPOSITION}


def _descend(experiments: Experiments, top: FailingRun) -> tuple[list[FailingRun], bool]:
    """Returns the rungs that fail, lowest first, down to the first that passes, and whether none was void.

    What fails below a passing rung is not the user's failure. The symptom may change from rung to rung, so each
    run has its own.
    """
    failing, is_certain = [top], True
    waiting = _rungs_below(top.outcome)
    experiments.progress.question("At which stage does it enter?")
    while waiting:
        known = list(takewhile(lambda rung: experiments.knows(top.plan.at(rung)), waiting))
        batch = known or waiting[: experiments.width]
        waiting = waiting[len(batch) :]
        outcomes = experiments.run([top.plan.at(rung) for rung in batch])
        for rung, outcome in zip(batch, outcomes, strict=True):
            experiments.record_rung(rung, outcome)
        for rung, outcome in zip(batch, outcomes, strict=True):
            if outcome.passed:
                return failing, is_certain
            if outcome.failure:
                failing.insert(0, FailingRun(top.plan.at(rung), outcome))
            else:
                is_certain = False
                experiments.note(
                    f"The run up to {rung.value} proved nothing ({outcome.void}), so the failure may enter there."
                )
    return failing, is_certain


def stage_of(run: FailingRun) -> Stage | None:
    """Returns the last stage that the run goes through, or None for a custom backend, which is no stage of torch's."""
    is_exported = run.decisions(Kind.EXPORT) and not run.decisions(Kind.FUNCTION)
    if is_exported and (run.plan.rung is Rung.DYNAMO or not _has_backend(run.outcome)):
        return Stage.EXPORT
    if run.plan.rung is Rung.FULL:
        return None if has_custom_backend(run.outcome) else Stage.INDUCTOR
    return Stage(run.plan.rung.value)  # A lower rung is named after its last stage.


def _has_backend(outcome: Outcome) -> bool:
    return bool(set(outcome.backends) - {NO_BACKEND})


def has_custom_backend(outcome: Outcome) -> bool:
    return bool(outcome.of(Kind.BACKEND))


def uses_inductor(outcome: Outcome) -> bool:
    return bool(outcome.of(Kind.DIRECTION, Kind.PASS))


def _rungs_below(outcome: Outcome) -> list[Rung]:
    """Returns the rungs that the script's own backend goes through, highest first."""
    if not _has_backend(outcome) and (outcome.backends or (outcome.failure and outcome.failure.compiling)):
        return [Rung.DYNAMO]
    if not has_custom_backend(outcome) or uses_inductor(outcome):
        return [Rung.DECOMPOSITION, Rung.AOT_AUTOGRAD, Rung.DYNAMO]
    return [Rung.AOT_AUTOGRAD, Rung.DYNAMO] if outcome.used_aot_autograd else [Rung.DYNAMO]
