"""At which stage does the failure enter?"""

from itertools import takewhile

from torchblame.driver.investigate.experiments import Experiments, FailingRun
from torchblame.driver.investigate.findings import Notebook
from torchblame.model.decisions.decision import Kind, Stage
from torchblame.model.decisions.plan import Rung
from torchblame.model.protocol.outcome import Outcome

_STAGES = {
    Rung.DYNAMO: Stage.DYNAMO,
    Rung.AOT_AUTOGRAD: Stage.AOT_AUTOGRAD,
    Rung.DECOMPOSITION: Stage.DECOMPOSITION,
    Rung.INDUCTOR: Stage.INDUCTOR,
}


def descend(experiments: Experiments, top: FailingRun, notebook: Notebook) -> list[FailingRun]:
    """The rungs that fail, lowest first, down to the first that passes.

    What fails below a passing rung is not the user's failure. The symptom may change from rung to rung, so each
    scene has its own.
    """
    failing = [top]
    waiting = _rungs_below(top.outcome)
    experiments.progress.question("At which stage does it enter?")
    while waiting:
        known = list(takewhile(lambda rung: experiments.knows(top.plan.at(rung)), waiting))
        batch = known or waiting[: experiments.width]
        waiting = waiting[len(batch) :]
        outcomes = experiments.run([top.plan.at(rung) for rung in batch])
        for rung, outcome in zip(batch, outcomes, strict=True):
            notebook.step(rung, outcome)
        for rung, outcome in zip(batch, outcomes, strict=True):
            if outcome.passed:
                return failing
            if outcome.failure:
                failing.insert(0, FailingRun(top.plan.at(rung), outcome))
            else:
                notebook.untested.add(_STAGES[rung])
                notebook.notes.append(
                    f"The run up to {_STAGES[rung].value} proved nothing ({outcome.void}), "
                    "so the failure may enter there."
                )
    return failing


def stage_of(scene: FailingRun) -> Stage | None:
    """The last stage that the scene runs. None for a custom backend, which is no stage of torch's."""
    if scene.plan.rung is Rung.FULL:
        return None if has_custom_backend(scene.outcome) else Stage.INDUCTOR
    return _STAGES[scene.plan.rung]


def has_custom_backend(outcome: Outcome) -> bool:
    return bool(outcome.of(Kind.BACKEND))


def _rungs_below(outcome: Outcome) -> list[Rung]:
    """Only stages that the script's own backend goes through, highest first."""
    if outcome.failure and outcome.failure.compiling and not outcome.backends:
        return [Rung.DYNAMO]
    if not has_custom_backend(outcome) or outcome.of(Kind.DIRECTION, Kind.PASS):
        return [Rung.DECOMPOSITION, Rung.AOT_AUTOGRAD, Rung.DYNAMO]
    return [Rung.AOT_AUTOGRAD, Rung.DYNAMO] if outcome.used_aot_autograd else [Rung.DYNAMO]
