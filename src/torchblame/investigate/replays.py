"""Does the captured call fail as the script did? Does what cures it cure the script?"""

import re
from dataclasses import replace

from msgspec import structs

from torchblame.investigate.findings import Cause, Notebook, Scope
from torchblame.investigate.lab import InconclusiveError, Lab, Scene
from torchblame.investigate.proof import cured
from torchblame.investigate.reproduce import baseline_for, far_enough
from torchblame.model.capture import Capture
from torchblame.model.decision import Kind, namesakes_id
from torchblame.model.diagnosis import Replay
from torchblame.model.failure import Ending, Failure
from torchblame.model.outcome import Outcome
from torchblame.model.plan import Plan, Rung, Watch
from torchblame.search.answer import Answer

AFFORDABLE = 300.0
"""A script that took longer than this many seconds to go wrong is not run again unasked."""
_PARTICULARS = re.compile(r"[^'\"(]*/[^'\"]*\.py\b|\d+")
"""The paths and the figures in a message."""
_HAS_NAMESAKES = (Kind.DECOMPOSITION, Kind.PASS, Kind.PATTERN, Kind.LOWERING, Kind.PARTITIONER, Kind.CSE, Kind.OP)


def reproduce(lab: Lab, capture: Capture, notebook: Notebook) -> Scene:
    """`lab` runs the replay."""
    lab.progress.question(f"Does a replay of {capture} fail in the same way?")
    plan = baseline_for(capture.failure)
    outcome, traced = lab.run([plan, plan.at(Rung.DYNAMO)])
    if outcome.passed and any("environ" in statement.text for statement in capture.program.setup):
        lab.fresh_only = True  # A fork has imported torch before the variable was set.
        outcome = lab.run([plan])[0]
    if not traced.passed:
        raise InconclusiveError(f"the captured call cannot be replayed ({traced.void or traced.failure})")
    if outcome.failure is None or not is_same(outcome.failure, capture.failure):
        ending = "passes" if outcome.passed else f"ends in another way ({outcome.void or outcome.failure})"
        lacking = "".join(f", perhaps for lack of {what}" for what in capture.left_behind[:1])
        raise InconclusiveError(f"a replay of the captured call {ending}{lacking}")
    notebook.baseline, notebook.replay = outcome, Replay(str(capture))
    notebook.step(Rung.DYNAMO, traced)
    notebook.step(Rung.FULL, outcome)
    if outcome.failure.ending is Ending.WRONG and outcome.of(Kind.LOWERING):
        lab.progress.question("Which kernel is the first to go wrong?")
        notebook.kernels = lab.once([plan.watching(Watch.KERNELS)])[0].kernels
        lab.divergence = next((kernel for kernel in notebook.kernels if kernel.wrong), None)
    return Scene(plan, outcome)


def is_affordable(first: Outcome, scope: Scope) -> bool:
    return first.seconds <= AFFORDABLE if scope.confirm is None else scope.confirm


def confirm_on_script(lab: Lab, first: Outcome, capture: Capture, causes: list[Cause]) -> tuple[list[Cause], Plan]:
    """The causes, with their namesakes if the script's other graphs need those off too, and the plan that passes."""
    lab.progress.question("Does the script itself pass with that off?")
    top = Scene(baseline_for(capture.failure), first)
    widened = [replace(cause, alike=(*cause.alike, *_namesakes(cause))) for cause in causes]
    for attempt in (causes, widened) if widened != causes else (causes,):
        plan = structs.replace(cured(top, attempt), until=far_enough(first))
        outcome = lab.run([plan], fresh=True)[0]
        if top.judge(plan, outcome) is Answer.PASSES:
            return attempt, plan
        if outcome.failure is None or not outcome.failure.same_as(top.failure):
            break
    still = f"still fails ({outcome.failure})" if outcome.failure else "was not shown to pass"
    raise InconclusiveError(f"with the cause that a replay showed off ({causes[0]}), the script {still}")


def _namesakes(cause: Cause) -> list[str]:
    return [namesakes_id(decision) for decision in cause.decisions if decision.kind in _HAS_NAMESAKES]


def is_same(replayed: Failure, original: Failure) -> bool:
    """The signature of an error holds the script's line, which a replay does not have."""
    if replayed.same_as(original) or replayed.ending is not Ending.EXCEPTION:
        return replayed.same_as(original)
    first, second = (
        (each.ending, each.what, each.compiling, _PARTICULARS.sub("#", each.message.partition("\n")[0]))
        for each in (replayed, original)
    )
    return first == second
