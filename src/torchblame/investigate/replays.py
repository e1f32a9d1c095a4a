"""Does the captured call fail as the script did? Does what cures it cure the script?"""

import re
from dataclasses import replace

from msgspec import structs

from torchblame.investigate.fakes import SURVEY, wants_survey
from torchblame.investigate.findings import Cause, Notebook, Scope
from torchblame.investigate.lab import InconclusiveError, Lab, Scene
from torchblame.investigate.proof import cured, namesakes
from torchblame.investigate.reproduce import baseline_for, far_enough
from torchblame.investigate.windows import LEAST_STEPS
from torchblame.model.capture import Capture
from torchblame.model.diagnosis import Replay
from torchblame.model.failure import Ending, Failure
from torchblame.model.outcome import Outcome
from torchblame.model.plan import Plan, Rung, Watch
from torchblame.search.answer import Answer

AFFORDABLE = 300.0
"""A script that took longer than this many seconds to go wrong is not run again unasked."""
_PARTICULARS = re.compile(r"[^'\"(]*/[^'\"]*\.py\b|\d+")
"""The paths and the figures in a message."""


class TooLongError(Exception):
    """The cured script ran past its time. That shows nothing against the cause, and no search on it would end."""


def reproduce(lab: Lab, capture: Capture, scope: Scope, notebook: Notebook) -> Scene:
    """`lab` runs the replay."""
    lab.progress.question(f"Does a replay of {capture} fail in the same way?")
    plan = baseline_for(capture.failure)
    tapped = plan.watching(Watch.KERNELS) if capture.failure.ending is Ending.WRONG else plan
    if _is_small(capture):
        lab.run_ahead(tapped, [_lower(plan, capture), *(SURVEY if wants_survey(scope) else ())])
    outcome = lab.run([tapped])[0]
    if outcome.failure and outcome.failure.same_as(capture.failure):
        lab.take_for(plan, outcome)
        notebook.kernels = lab.kernels = outcome.kernels
    outcome = lab.run([plan])[0]  # Copying the buffers takes memory, and could have hidden the fault.
    if outcome.passed and any("environ" in statement.text for statement in capture.program.setup):
        lab.fresh_only = True  # A fork has imported torch before the variable was set.
        outcome = lab.run([plan])[0]
    if outcome.failure is None or not is_same(outcome.failure, capture.failure):
        require_sound(lab, plan, capture)
        ending = "passes" if outcome.passed else f"ends in another way ({outcome.void or outcome.failure})"
        lacking = "".join(f", perhaps for lack of {what}" for what in capture.left_behind[:1])
        raise InconclusiveError(f"a replay of the captured call {ending}{lacking}")
    notebook.baseline, notebook.replay = outcome, Replay(str(capture))
    notebook.step(Rung.FULL, outcome)
    return Scene(plan, outcome)


def require_sound(lab: Lab, plan: Plan, capture: Capture) -> None:
    """A replay that passes on no rung may itself be at fault."""
    if not lab.run([_lower(plan, capture)])[0].passed and not (traced := lab.run([plan.at(Rung.DYNAMO)])[0]).passed:
        raise InconclusiveError(f"the captured call cannot be replayed ({traced.void or traced.failure})")


def _is_small(capture: Capture) -> bool:
    """A large graph will probably be searched in a window, so few questions are put to the whole of it."""
    return len(capture.program.steps) < LEAST_STEPS


def _lower(plan: Plan, capture: Capture) -> Plan:
    return plan.at(Rung.DECOMPOSITION if _is_small(capture) else Rung.DYNAMO)


def is_affordable(first: Outcome, scope: Scope) -> bool:
    return first.seconds <= AFFORDABLE if scope.confirm is None else scope.confirm


def confirm_on_script(lab: Lab, first: Outcome, capture: Capture, causes: list[Cause]) -> tuple[list[Cause], Plan]:
    """The causes, with their namesakes if the script's other graphs need those off too, and the plan that passes."""
    lab.progress.question("Does the script itself pass with that off?")
    top = Scene(baseline_for(capture.failure), first)
    widened = [
        replace(cause, alike=(*cause.alike, *(id for id in namesakes(cause) if id not in cause.alike)))
        for cause in causes
    ]
    for attempt in (causes, widened) if widened != causes else (causes,):
        plan = structs.replace(cured(top, attempt), until=far_enough(first))
        outcome = lab.run([plan], fresh=True)[0]
        if top.judge(plan, outcome) is Answer.PASSES:
            return attempt, plan
        if outcome.failure and outcome.failure.ending is Ending.TIMEOUT:
            raise TooLongError(outcome.failure)
        if outcome.failure is None or not outcome.failure.same_as(top.failure):
            break
    still = f"still fails ({outcome.failure})" if outcome.failure else "was not shown to pass"
    raise InconclusiveError(f"with the cause that a replay showed off ({causes[0]}), the script {still}")


def is_same(replayed: Failure, original: Failure) -> bool:
    """The signature of an error holds the script's line, which a replay does not have."""
    if replayed.same_as(original) or replayed.ending is not Ending.EXCEPTION:
        return replayed.same_as(original)
    first, second = (
        (each.ending, each.what, each.compiling, _PARTICULARS.sub("#", each.message.partition("\n")[0]))
        for each in (replayed, original)
    )
    return first == second
