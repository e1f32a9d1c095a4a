"""The captured call as a place to search, and when the script itself is started again to confirm a cure."""

from msgspec import structs

from torchblame.driver.investigate.experiments import Experiments
from torchblame.driver.investigate.job.calls import OneCall
from torchblame.driver.investigate.job.reruns import baseline_for, far_enough
from torchblame.driver.investigate.scope import Scope
from torchblame.model.decisions.plan import Plan, Watch
from torchblame.model.diagnosis import Replay
from torchblame.model.programs.capture import Capture
from torchblame.model.programs.script import replay_variant
from torchblame.model.programs.window import window_script
from torchblame.model.protocol.outcome import Outcome

QUICK = 60.0
"""A script that took longer than this many seconds to go wrong is not started again unasked."""


def as_call(experiments: Experiments, capture: Capture) -> OneCall:
    program, tensors = capture.program, experiments.prober.tensors
    return OneCall(
        experiments.on(replay_variant(program, tensors)),
        Replay(str(capture)),
        capture.failure,
        tuple(step.name for step in program.steps),
        lambda window: experiments.on(window_script(program, tensors, window).variant(program)),
        needs_environment=any("environ" in statement.text for statement in program.setup),
        lacking=capture.left_behind,
    )


def is_affordable(first: Outcome, scope: Scope) -> bool:
    """Whether the script may be started again, although the search could do without."""
    if scope.confirm is not None or scope.go_on:
        return bool(scope.confirm)
    return first.seconds <= QUICK and first.footprint.is_traceless


def confirming_plan(first: Outcome, off: tuple[str, ...]) -> Plan:
    """Returns the plan of a start with these off. Its calls are compared, since a cure may uncover a wrong result."""
    assert first.failure is not None
    return structs.replace(baseline_for(first.failure).watching(Watch.EAGER).without(off), until=far_enough(first))


def confirm_early(experiments: Experiments, searching: Experiments, first: Outcome) -> None:
    """Has the confirming start go ahead as soon as the search on the call has a likely cure."""
    if is_affordable(first, experiments.scope) and not experiments.scope.go_on:
        searching.announce_cure = lambda plan: experiments.prober.expect(confirming_plan(first, plan.off))
