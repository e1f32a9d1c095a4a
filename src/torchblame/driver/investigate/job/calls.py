"""The search on one compiled call, be it held in the job or replayed from its capture."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from torchblame.driver.investigate import proof
from torchblame.driver.investigate.causes.fakes import SURVEY, wants_survey
from torchblame.driver.investigate.causes.proving import proven, trusting_no_fork, with_places
from torchblame.driver.investigate.experiments import Experiments, FailingRun, InconclusiveError
from torchblame.driver.investigate.findings import Cause, Notebook, Scope
from torchblame.driver.investigate.job import windows
from torchblame.driver.investigate.job.reruns import baseline_for
from torchblame.driver.search.answer import Answer
from torchblame.model.decisions.plan import Plan, Rung, Watch
from torchblame.model.diagnosis import Replay
from torchblame.model.failure import Ending, Failure

_PARTICULARS = re.compile(r"[^'\"(]*/[^'\"]*\.py\b|\d+")
"""The paths and the figures in a message."""


@dataclass(frozen=True)
class OneCall:
    experiments: Experiments
    """Its probes make the call again."""
    replay: Replay
    failure: Failure
    steps: tuple[str, ...]
    window: Callable[[range], Experiments]
    """Gives a lab whose probes compile only these steps."""
    off: tuple[str, ...] = ()
    """The cures that were already in force when it went wrong."""
    is_frame: bool = False
    """Whether its probes trace the function again, in which case even the lowest rung may be at fault."""
    needs_environment: bool = False
    lacking: tuple[str, ...] = ()
    """What the job had, and its probes lack."""

    @property
    def plan(self) -> Plan:
        return baseline_for(self.failure).without(self.off)

    @property
    def is_small(self) -> bool:
        """A large graph will probably be searched in a window, so few questions are put to the whole of it."""
        return len(self.steps) < windows.LEAST_STEPS

    def __str__(self) -> str:
        return "the held call" if self.replay.held else "the captured call"


def search(call: OneCall, scope: Scope, notebook: Notebook, *, in_fresh: bool) -> tuple[list[Cause], Plan]:
    """The causes of its failure, and the plan that cures it. With `in_fresh`, no fork's word is taken for the cure."""
    experiments = call.experiments

    def attempt() -> tuple[list[Cause], Plan]:
        top = reproduce(call, scope, notebook)
        causes = _in_window(call, top, scope, notebook)
        if causes is None:  # A window is proven on the whole call, which shows that it can pass.
            _require_sound(call)
            return proven(experiments, top, scope, notebook, in_fresh=in_fresh)
        cure = proof.cured(top, causes)
        if in_fresh and not experiments.run([cure])[0].fresh:
            proof.show_in_fresh(experiments, top, cure, experiments.rerun([], fresh=[cure])[0])
        notebook.top = top
        return causes, cure

    causes, cure = trusting_no_fork(experiments, attempt)
    notebook.causes = [with_places(experiments, cause) for cause in causes]
    return notebook.causes, cure


def reproduce(call: OneCall, scope: Scope, notebook: Notebook) -> FailingRun:
    """The scene in which the call fails as it did in the job."""
    experiments, plan = call.experiments, call.plan
    experiments.progress.question(f"Does {call.replay.call} fail in the same way when it is made again?")
    tapped = plan.watching(Watch.KERNELS) if call.failure.ending is Ending.WRONG else plan
    if call.is_small and not call.is_frame:
        experiments.run_ahead(tapped, [_lower(call), *(SURVEY if wants_survey(scope) else ())])
    outcome = experiments.run([tapped])[0]
    if outcome.failure and outcome.failure.same_as(call.failure):
        experiments.take_for(plan, outcome)
        notebook.kernels = experiments.kernels = outcome.kernels
    outcome = experiments.run([plan])[0]  # Copying the buffers takes memory, and could have hidden the fault.
    if outcome.passed and call.needs_environment:
        experiments.fresh_only = True  # A fork has imported torch before the variable was set.
        outcome = experiments.run([plan])[0]
    if outcome.failure is None or not is_same(outcome.failure, call.failure):
        _require_sound(call)
        ending = "passes" if outcome.passed else f"ends in another way ({outcome.void or outcome.failure})"
        lacking = "".join(f", perhaps for lack of {what}" for what in call.lacking[:1])
        raise InconclusiveError(f"a replay of {call} {ending}{lacking}")
    notebook.baseline, notebook.replay, notebook.call_lab = outcome, call.replay, experiments
    notebook.step(Rung.FULL, outcome)
    return FailingRun(plan, outcome)


def failing(call: OneCall) -> tuple[Experiments, FailingRun] | None:
    """The call's lab and its scene, if it fails there as it did in the job."""
    failure = call.experiments.run([call.plan])[0].failure
    return (call.experiments, call.experiments.scene(call.plan)) if failure and is_same(failure, call.failure) else None


def is_same(replayed: Failure, original: Failure) -> bool:
    """Whether a replay fails as the job did. An error's signature holds the script's line, which a replay lacks."""
    if replayed.same_as(original) or replayed.ending is not Ending.EXCEPTION:
        return replayed.same_as(original)
    first, second = (
        (each.ending, each.what, each.compiling, _PARTICULARS.sub("#", each.message.partition("\n")[0]))
        for each in (replayed, original)
    )
    return first == second


def _require_sound(call: OneCall) -> None:
    """Raises if the graph passes on no rung, since the replay or the program may then be at fault."""
    experiments = call.experiments
    if call.is_frame or experiments.run([_lower(call)])[0].passed:
        return
    if not (traced := experiments.run([call.plan.at(Rung.DYNAMO)])[0]).passed:
        raise InconclusiveError(f"{call} fails with no backend too ({traced.void or traced.failure})")


def _lower(call: OneCall) -> Plan:
    return call.plan.at(Rung.DECOMPOSITION if call.is_small else Rung.DYNAMO)


def _in_window(call: OneCall, top: FailingRun, scope: Scope, notebook: Notebook) -> list[Cause] | None:
    experiments = call.experiments
    if (narrowed := windows.around_hint(experiments, top, call.steps, call.window)) is None:
        return None
    aside = Notebook(notebook.first, ladder=dict(notebook.ladder))
    try:
        causes, _ = proven(*narrowed, scope, aside, in_fresh=False)
    except InconclusiveError:
        return None
    if aside.interrupted:
        raise KeyboardInterrupt
    if (found := windows.in_the_whole(experiments, top, causes)) is not None:
        notebook.ladder, notebook.mismatches, notebook.coverage = aside.ladder, aside.mismatches, aside.coverage
        notebook.notes += aside.notes
        flips = aside.curing_settings
        notebook.curing_settings = [
            ids for ids in flips if experiments.answer(top, top.plan.without(ids)) is Answer.PASSES
        ]
    return found
