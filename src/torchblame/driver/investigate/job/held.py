"""The search in the job that is held at its failing call: on the graph, or else on the frame or the exported module."""

from collections.abc import Sequence
from functools import partial

from msgspec import structs

from torchblame.driver.investigate import proof, verdicts
from torchblame.driver.investigate.causes import fakes, settings, shapes
from torchblame.driver.investigate.causes.ladder import OtherStageError
from torchblame.driver.investigate.causes.proving import with_places
from torchblame.driver.investigate.experiments import Experiments, InconclusiveError
from torchblame.driver.investigate.explanation import Cause, Conclusion, Explanation, cured
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.driver.investigate.findings import Findings
from torchblame.driver.investigate.job import calls, replays, reruns
from torchblame.driver.investigate.job.calls import OneCall
from torchblame.driver.investigate.proof import DEAD_ENDS
from torchblame.driver.search.answer import Answer
from torchblame.model.decisions.kinds import Kind, Stage, Trait
from torchblame.model.decisions.plan import Rung
from torchblame.model.diagnosis import Diagnosis, Replay
from torchblame.model.failure import Ending, Failure
from torchblame.model.protocol.held import HeldCall, HeldPart, HeldProbe
from torchblame.model.protocol.outcome import Outcome
from torchblame.model.protocol.probing import StoppedError

_NO_MORE = (*DEAD_ENDS, StoppedError, KeyboardInterrupt)
"""After the proof, these end only a further question."""


def as_call(experiments: Experiments, held: HeldCall, part: HeldPart, off: tuple[str, ...] = ()) -> OneCall:
    def window(steps: range) -> Experiments:
        return experiments.on(HeldProbe(held.id, part, held.steps[steps.start : steps.stop]))

    steps, is_frame = held.steps if part is HeldPart.GRAPH else (), part is HeldPart.FRAME
    replay = Replay(str(held), held=True, traced_only=is_frame)
    return OneCall(experiments.on(HeldProbe(held.id, part)), replay, held.failure, steps, window, off)


def search(experiments: Experiments, outcome: Outcome, off: tuple[str, ...] = ()) -> Conclusion:
    """Explains the held call's failure, or finds that it is the program's own. `off` is already cured."""
    held = outcome.held
    assert held is not None
    if held.has_graph:
        try:
            return _in_graph(experiments, outcome, held, off)
        except InconclusiveError as stop:
            if isinstance(stop, OtherStageError) or not (held.has_frame or held.has_export):
                raise
            experiments.forget_the_call(stop)
    if held.has_export:
        return calls.search(as_call(experiments, held, HeldPart.EXPORT, off), in_fresh=True)
    return _in_frame(experiments, outcome, held, off)


def as_it_ended(experiments: Experiments, first: Outcome, *, hold: bool = False) -> Outcome:
    """Lets the held job fail. An error may end it in another form than it was raised in, or may be caught.

    With `hold`, a job that outlives it may come back held at a later failure.
    """
    if first.held is None:
        return first
    if first.held.failure.ending is not Ending.WRONG:
        experiments.progress.question("How does the job end, now that it is given the error?")
    ended = experiments.prober.release(hold=hold)
    if ended is None or ended.void or first.held.failure.ending is Ending.WRONG:
        return structs.replace(first, held=None)
    is_another = ended.held or (ended.failure and ended.failure.ending is Ending.WRONG)
    return ended if is_another else structs.replace(ended, capture=first.capture)


def _in_graph(experiments: Experiments, outcome: Outcome, held: HeldCall, off: tuple[str, ...]) -> Explanation:
    call = as_call(experiments, held, HeldPart.GRAPH, off)
    if not off:
        replays.confirm_early(experiments, call.experiments, outcome)
    found = calls.search(call, in_fresh=True)
    if experiments.findings.interrupted:
        return found
    try:
        if held.has_backward:
            found = found.with_each(partial(_with_backward, experiments, held))
        is_a_lie = found.causes[0].stage is Stage.FAKE_TENSOR or found.causes[0].kind is Kind.TRITON_KERNEL
        if not is_a_lie and (lie := _lying_fake(experiments, outcome)):
            return lie
        if held.is_symbolic and (retracing := _retracing(experiments, outcome, off)):
            found = found.with_each(partial(_with_shapes, *retracing, found.causes))
        has_changes = len(found.causes) == 1 and settings.changed_by_the_script(found.run, Stage.DYNAMO)
        if has_changes and (retracing := _retracing(experiments, outcome, off)):
            found = found.with_each(partial(settings.with_changes_needed, *retracing, stage=Stage.DYNAMO))
    except _NO_MORE as stop:
        experiments.record_stop(stop)
    return found


def _in_frame(experiments: Experiments, outcome: Outcome, held: HeldCall, off: tuple[str, ...]) -> Conclusion:
    """Searches by tracing alone. The function runs only once, and last, since that may change what Dynamo sees."""
    call, goes_on = as_call(experiments, held, HeldPart.FRAME, off), experiments.scope.go_on
    if not off:
        replays.confirm_early(experiments, call.experiments, outcome)
    try:
        found = calls.search(call, in_fresh=False)
    except InconclusiveError:
        has_raised_again = experiments.findings.baseline is not None
        if has_raised_again and not goes_on and (own := _own_fault(call)):
            return own
        raise
    if goes_on:  # The job itself is about to make the call.
        return found
    if own := _own_fault(call):
        return own
    try:
        return _lying_fake(experiments, outcome) or found
    except _NO_MORE as stop:
        experiments.record_stop(stop)
        return found


def _own_fault(call: OneCall) -> Diagnosis | None:
    experiments = call.experiments
    experiments.progress.question("Does that call pass without the compiler?")
    plain = experiments.once([fakes.IN_EAGER])[0]
    if plain.void:
        raise InconclusiveError(f"the held call proved nothing without the compiler: {plain.void}")
    experiments.record_rung(Rung.NONE, plain)
    if plain.failure is None:
        experiments.record(Findings(mismatches=plain.mismatches, coverage=plain.coverage))
        return None
    return as_own_fault(experiments, plain.failure, call.failure)


def as_own_fault(experiments: Experiments, uncompiled: Failure, compiled: Failure) -> Diagnosis:
    experiments.note(f"Compiled, it ends in another way: {compiled}")
    failure = structs.replace(uncompiled, source=uncompiled.source or compiled.source)
    return verdicts.fails_without_compile(failure, "the call that fails also raises with no compiler at all")


def _with_backward(experiments: Experiments, held: HeldCall, cause: Cause) -> Cause:
    """Adds the places where the same op goes wrong in the backward pass, which the job had not yet come to."""
    names = cause.namesakes
    if not names or set(names) <= set(cause.alike):
        return cause
    experiments.progress.question("Does the same op go wrong in the backward pass too?")
    both = experiments.on(HeldProbe(held.id, HeldPart.GRAPH, backward=True))
    witness = cause.witness.plan
    alone = witness.only({decision.kind for decision in cause.decisions}, [*witness.on, *names]).without(cause.ids)
    both.run_ahead(alone, [alone.without(names)])
    outcome = both.run([alone])[0]
    if outcome.failure is None:
        return cause
    is_cured = both.answer(FailingRun(alone, outcome), alone.without(names)) is Answer.PASSES
    return with_places(experiments, cause.with_namesakes()) if is_cured else cause


def _retracing(
    experiments: Experiments, outcome: Outcome, off: tuple[str, ...]
) -> tuple[Experiments, FailingRun] | None:
    """Returns experiments that can switch Dynamo's decisions too, as a held graph cannot, and their failing run."""
    if outcome.held and outcome.held.has_frame:
        return calls.failing(as_call(experiments, outcome.held, HeldPart.FRAME, off))
    return calls.failing(replays.as_call(experiments, outcome.capture)) if outcome.capture else None


def _with_shapes(experiments: Experiments, whole: FailingRun, causes: Sequence[Cause], cause: Cause) -> Cause:
    others_off = cured(whole, [other for other in causes if other is not cause])
    if cause.kind.has(Trait.SELF_SUFFICIENT) or (run := experiments.still_failing(whole, others_off)) is None:
        return cause
    return shapes.with_shapes_needed(experiments, run, cause)


def _lying_fake(experiments: Experiments, outcome: Outcome) -> Explanation | None:
    """Finds the fake kernel that is the real cause, if one is.

    Some lies can be tied to a failure only by breaking the graph and running on, which a held call cannot do. So this
    turns to the capture, or to the script if that is cheap or the op is the user's own.
    """
    mismatches, scope = experiments.findings.mismatches, experiments.scope
    if not mismatches or not fakes.wants_survey(experiments):
        return None
    failing = calls.failing(replays.as_call(experiments, outcome.capture)) if outcome.capture else None
    replay = Replay(str(outcome.capture)) if failing else None
    may_restart = scope.confirm is not False and not scope.go_on and any(lie.custom for lie in mismatches)
    if failing is None and (may_restart or replays.is_affordable(outcome, scope)):
        assert outcome.failure is not None
        plan = structs.replace(reruns.baseline_for(outcome.failure), until=reruns.far_enough(outcome))
        failing = calls.failing_like(experiments, plan, outcome.failure)
    if failing is None or (cause := fakes.guilty_fakes(*failing)) is None:
        return None
    proof.confirm(*failing, [cause], cause.control)
    return Explanation(failing[1], (cause,), replay=replay, on_the_call=failing[0] if replay else None)
