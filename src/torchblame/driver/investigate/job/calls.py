"""The search on one compiled call, be it held in the job or replayed from its capture."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from torchblame.debug_log import swallowed
from torchblame.driver.investigate import proof
from torchblame.driver.investigate.causes.fakes import SURVEY, wants_survey
from torchblame.driver.investigate.causes.proving import proven, trusting_no_fork, with_places
from torchblame.driver.investigate.experiments import Experiments, InconclusiveError
from torchblame.driver.investigate.explanation import Explanation
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.driver.investigate.findings import Findings
from torchblame.driver.investigate.job import device, windows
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
    """Gives experiments whose probes compile only these steps."""
    off: tuple[str, ...] = ()
    """The cures that were already in force when it went wrong."""
    needs_environment: bool = False
    lacking: tuple[str, ...] = ()
    """What the job had, and its probes lack."""

    @property
    def plan(self) -> Plan:
        return baseline_for(self.failure).without(self.off)

    @property
    def is_small(self) -> bool:
        """Whether it is searched whole. A larger graph will probably be searched in a window."""
        return len(self.steps) < windows.LEAST_STEPS

    def __str__(self) -> str:
        return "the held call" if self.replay.held else "the captured call"


def search(call: OneCall, *, in_fresh: bool) -> Explanation:
    """Finds and proves the causes of its failure. With `in_fresh`, no fork's word is taken for the cure."""
    experiments = call.experiments

    def attempt() -> Explanation:
        top = _reproduce(call)
        found = _in_window(call, top)
        if found is None:  # A window is proven on the whole call, which shows that it can pass.
            _require_sound(call)
            return proven(experiments, top, in_fresh=in_fresh)
        if in_fresh and not experiments.run([found.cure])[0].fresh:
            proof.show_in_fresh(experiments, top, found.cure, experiments.rerun([], fresh=[found.cure])[0])
        return found

    found = trusting_no_fork(experiments, attempt).with_each(partial(with_places, experiments))
    return replace(found, replay=call.replay, on_the_call=experiments)


def _reproduce(call: OneCall) -> FailingRun:
    """Returns the run in which the call fails as it did in the job."""
    experiments, plan = call.experiments, call.plan
    experiments.progress.question(f"Does {call.replay.call} fail in the same way when it is made again?")
    tapped = plan.watching(Watch.KERNELS) if call.failure.ending is Ending.WRONG else device.placing(plan, call.failure)
    tapped = plan if experiments.exports_again else tapped
    if call.is_small and not experiments.only_traces:
        experiments.run_ahead(tapped, [_lower(call), *(SURVEY if wants_survey(experiments) else ())])
    outcome = experiments.run([tapped])[0]
    if outcome.failure and outcome.failure.same_as(call.failure):
        experiments.take_for(plan, outcome)
        experiments.kernels = outcome.kernels
        experiments.record(Findings(kernels=outcome.kernels))
    outcome = experiments.run([plan])[0]  # Copying the buffers takes memory, and could have hidden the fault.
    if outcome.passed and call.needs_environment:
        experiments.fresh_only = True  # A fork has imported torch before the variable was set.
        outcome = experiments.run([plan])[0]
    if outcome.failure is None or not is_same(outcome.failure, call.failure):
        _require_sound(call)
        ending = "passes" if outcome.passed else f"ends in another way ({outcome.void or outcome.failure})"
        lacking = "".join(f", perhaps for lack of {what}" for what in call.lacking[:1])
        raise InconclusiveError(f"a replay of {call} {ending}{lacking}")
    experiments.record(Findings(baseline=outcome, replay=call.replay))
    experiments.record_rung(Rung.FULL, outcome)
    return FailingRun(plan, outcome)


def failing(call: OneCall) -> tuple[Experiments, FailingRun] | None:
    """Returns the call's experiments and its run, if it fails there as it did in the job."""
    return failing_like(call.experiments, call.plan, call.failure)


def failing_like(experiments: Experiments, plan: Plan, original: Failure) -> tuple[Experiments, FailingRun] | None:
    outcome = experiments.run([plan])[0]
    return (experiments, FailingRun(plan, outcome)) if outcome.failure and is_same(outcome.failure, original) else None


def is_same(replayed: Failure, original: Failure) -> bool:
    """Whether a replay fails as the job did. An error's signature holds the script's line, which a replay lacks."""
    if replayed.same_as(original) or replayed.ending is not Ending.EXCEPTION:
        return replayed.same_as(original)
    first, second = (
        (each.ending, each.what, each.compiling, _PARTICULARS.sub("#", each.gist or each.message.partition("\n")[0]))
        for each in (replayed, original)
    )
    return first == second


def _require_sound(call: OneCall) -> None:
    """Raises if the graph passes on no rung, since the replay or the program may then be at fault."""
    experiments = call.experiments
    if experiments.only_traces or experiments.run([_lower(call)])[0].passed:
        if experiments.exports_again:
            experiments.record_rung(Rung.NONE, experiments.run([_lower(call)])[0])
        return
    if experiments.exports_again:
        plain = experiments.run([_lower(call)])[0]
        raise InconclusiveError(f"{call} fails with the original module too ({plain.void or plain.failure})")
    if not (traced := experiments.run([call.plan.at(Rung.DYNAMO)])[0]).passed:
        raise InconclusiveError(f"{call} fails with no backend too ({traced.void or traced.failure})")


def _lower(call: OneCall) -> Plan:
    if call.experiments.exports_again:
        return call.plan.at(Rung.NONE)
    return call.plan.at(Rung.DECOMPOSITION if call.is_small else Rung.DYNAMO)


def _in_window(call: OneCall, top: FailingRun) -> Explanation | None:
    experiments, known = call.experiments, call.experiments.findings
    if call.is_small or (narrowed := windows.around_hint(experiments, top, call.steps, call.window)) is None:
        return None
    near = narrowed[0].aside(Findings(known.first, ladder=known.ladder))
    try:
        found = proven(near, narrowed[1], in_fresh=False)
    except InconclusiveError:
        swallowed("searching a window")
        return None
    if (seen := near.findings).interrupted:
        raise KeyboardInterrupt
    if (causes := windows.in_the_whole(experiments, top, found.causes)) is None:
        return None
    experiments.record(replace(seen, stage=None, learned=()))
    flips = (ids for ids in found.curing_settings if experiments.answer(top, top.plan.without(ids)) is Answer.PASSES)
    return Explanation(top, tuple(causes), tuple(flips))
