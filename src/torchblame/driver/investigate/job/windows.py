"""In a large graph, the search runs on the few steps around a hint. What it finds is then held against the whole."""

from collections.abc import Callable, Sequence

from torchblame.driver.investigate.causes.hints import behind
from torchblame.driver.investigate.experiments import Experiments
from torchblame.driver.investigate.explanation import Cause, cured
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.driver.search.answer import Answer
from torchblame.model.decisions.decision import namesakes_id, steps_in

MARGIN, LONGEST = 2, 24
LEAST_STEPS = 40
"""A smaller graph compiles so quickly that the extra probes would not pay."""


def around_hint(
    experiments: Experiments, top: FailingRun, steps: Sequence[str], experiments_for: Callable[[range], Experiments]
) -> tuple[Experiments, FailingRun] | None:
    """Returns experiments on those steps, and the run in which they fail as the whole call does."""
    if (window := _window(experiments, top, steps)) is None:
        return None
    experiments.progress.question(f"Does it show in {len(window)} of the {len(steps)} ops alone?")
    near = experiments_for(window)
    near.kernels = experiments.kernels
    return (near, run) if (run := near.still_failing(top, top.plan)) else None


def in_the_whole(experiments: Experiments, top: FailingRun, causes: Sequence[Cause]) -> list[Cause] | None:
    """Returns the causes with their like in the rest of the graph, if each fails there alone and that is the cure."""
    experiments.progress.question("Does that hold for the whole call?")
    found = [cause.with_alike(_also_wrong(experiments, top, cause)) for cause in causes]
    experiments.announce_cure(cured(top, found))
    cure, *witnesses = experiments.answers(top, [cured(top, found), *(cause.witness.plan for cause in found)])
    if any(answer is not Answer.FAILS for answer in witnesses):
        return None
    if cure is not Answer.PASSES:
        # The kernels did not foretell it all, so the whole call may have a fault that the window lacks.
        if set(experiments.answers(top, [plan for cause in causes for plan in cause.controls])) != {Answer.PASSES}:
            return None
        found = [cause.with_namesakes() for cause in causes]
    return found if experiments.answer(top, cured(top, found)) is Answer.PASSES else None


def _window(experiments: Experiments, top: FailingRun, steps: Sequence[str]) -> range | None:
    """Returns the steps around those of the wrong kernel, or of the decision in which the compiler died."""
    last_words = [top.outcome.last_decision or ""] if top.failure.compiling else []
    ids = experiments.divergence.lowerings if experiments.divergence else last_words
    places = {step: index for index, step in enumerate(steps)}
    named = [places[word] for id in ids for word in steps_in(id) if word in places]
    close = [index for index in named if abs(index - named[0]) < LONGEST // 2]
    return range(max(min(close) - MARGIN, 0), min(max(close) + MARGIN + 1, len(places))) if close else None


def _also_wrong(experiments: Experiments, top: FailingRun, cause: Cause) -> list[str]:
    guilty = set(map(namesakes_id, cause.decisions))
    alike = [d for d in top.outcome.decisions if namesakes_id(d) in guilty and d.id not in cause.ids]
    return sorted({id for kernel in experiments.kernels if kernel.wrong for id in behind(kernel, alike)})
