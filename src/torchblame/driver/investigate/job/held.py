"""The search in the job that is held at its failing call: on the graph, or on the frame if Dynamo itself raised."""

from dataclasses import replace

from msgspec import structs

from torchblame.driver.investigate import proof, verdicts
from torchblame.driver.investigate.causes import fakes, shapes
from torchblame.driver.investigate.causes.proving import with_places
from torchblame.driver.investigate.causes.questions import OtherStageError
from torchblame.driver.investigate.experiments import Experiments, FailingRun, InconclusiveError
from torchblame.driver.investigate.findings import Cause, Notebook, Scope
from torchblame.driver.investigate.job import calls, replays, reruns
from torchblame.driver.investigate.job.calls import OneCall
from torchblame.driver.search.answer import Answer
from torchblame.model.decisions.decision import Kind, Stage
from torchblame.model.decisions.plan import Rung
from torchblame.model.diagnosis import Diagnosis, Replay
from torchblame.model.failure import Ending, Failure
from torchblame.model.protocol.held import HeldCall, HeldPart, HeldProbe, HoldLostError
from torchblame.model.protocol.outcome import Outcome
from torchblame.model.protocol.probing import StoppedError

_NO_MORE = (InconclusiveError, HoldLostError, StoppedError, proof.ForkDisagreesError)
"""After the proof, these end only a further question."""


def as_call(experiments: Experiments, held: HeldCall, part: HeldPart, off: tuple[str, ...] = ()) -> OneCall:
    def window(steps: range) -> Experiments:
        return experiments.on(HeldProbe(held.id, part, held.steps[steps.start : steps.stop]))

    steps, is_frame = held.steps if part is HeldPart.GRAPH else (), part is HeldPart.FRAME
    replay = Replay(str(held), held=True, traced_only=is_frame)
    return OneCall(experiments.on(HeldProbe(held.id, part)), replay, held.failure, steps, window, off, is_frame)


def search(
    experiments: Experiments, outcome: Outcome, scope: Scope, notebook: Notebook, off: tuple[str, ...] = ()
) -> list[Cause] | Diagnosis:
    """The causes of the held call's failure, or a diagnosis if it is the program's own. `off` is already cured."""
    held = outcome.held
    assert held is not None
    if held.has_graph:
        try:
            return _in_graph(experiments, outcome, held, scope, notebook, off)
        except InconclusiveError as stop:
            if isinstance(stop, OtherStageError) or not held.has_frame:
                raise
            notebook.forget_the_call(str(stop))
    return _in_frame(experiments, outcome, held, scope, notebook, off)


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


def _in_graph(
    experiments: Experiments, outcome: Outcome, held: HeldCall, scope: Scope, notebook: Notebook, off: tuple[str, ...]
) -> list[Cause]:
    call = as_call(experiments, held, HeldPart.GRAPH, off)
    if not off:
        replays.confirm_early(experiments, call.experiments, outcome, scope)
    causes, _ = calls.search(call, scope, notebook, in_fresh=True)
    if notebook.interrupted:
        return causes
    try:
        if held.has_backward:
            causes = notebook.causes = [_with_backward(experiments, held, cause) for cause in causes]
        if causes[0].stage is not Stage.FAKE_TENSOR and (lie := _lying_fake(experiments, outcome, scope, notebook)):
            return [lie]
        if held.is_symbolic and (retracing := _retracing(experiments, outcome, off)):
            causes = notebook.causes = [_with_shapes(*retracing, cause, causes, scope) for cause in causes]
    except (*_NO_MORE, KeyboardInterrupt) as stop:
        notebook.interrupted = isinstance(stop, KeyboardInterrupt)
    return causes


def _in_frame(
    experiments: Experiments, outcome: Outcome, held: HeldCall, scope: Scope, notebook: Notebook, off: tuple[str, ...]
) -> list[Cause] | Diagnosis:
    """The function really runs only once, and last, since that may change what Dynamo would see."""
    call = as_call(experiments, held, HeldPart.FRAME, off)
    if not off:
        replays.confirm_early(experiments, call.experiments, outcome, scope)
    try:
        causes, _ = calls.search(call, replace(scope, one_frame=True), notebook, in_fresh=False)
    except InconclusiveError:
        has_raised_again = notebook.baseline is not None
        if has_raised_again and not scope.go_on and (own := _own_fault(call, notebook)):
            return own
        raise
    if scope.go_on:  # The job itself is about to make the call.
        return causes
    if own := _own_fault(call, notebook):
        return own
    try:
        if lie := _lying_fake(experiments, outcome, scope, notebook):
            return [lie]
    except (*_NO_MORE, KeyboardInterrupt) as stop:
        notebook.interrupted = isinstance(stop, KeyboardInterrupt)
    return causes


def _own_fault(call: OneCall, notebook: Notebook) -> Diagnosis | None:
    call.experiments.progress.question("Does that call pass without the compiler?")
    plain = call.experiments.once([fakes.IN_EAGER])[0]
    if plain.void:
        raise InconclusiveError(f"the held call proved nothing without the compiler: {plain.void}")
    notebook.step(Rung.NONE, plain)
    if plain.failure is None:
        notebook.mismatches, notebook.coverage = {lie.site: lie for lie in plain.mismatches}, plain.coverage
        return None
    return as_own_fault(plain.failure, call.failure, notebook)


def as_own_fault(uncompiled: Failure, compiled: Failure, notebook: Notebook) -> Diagnosis:
    notebook.notes.append(f"Compiled, it ends in another way: {compiled}")
    notebook.causes, notebook.top = [], None
    failure = structs.replace(uncompiled, source=uncompiled.source or compiled.source)
    return verdicts.fails_without_compile(failure, "the call that fails also raises with no compiler at all")


def _with_backward(experiments: Experiments, held: HeldCall, cause: Cause) -> Cause:
    """Adds the places where the same op goes wrong in the backward pass, which the job had not yet come to."""
    names = proof.namesakes(cause)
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
    widened = proof.with_namesakes(cause)
    is_cured = both.answer(FailingRun(alone, outcome), alone.without(names)) is Answer.PASSES
    return with_places(experiments, widened) if is_cured else cause


def _retracing(
    experiments: Experiments, outcome: Outcome, off: tuple[str, ...]
) -> tuple[Experiments, FailingRun] | None:
    """A lab in which Dynamo's decisions can be switched too, which in a held graph they cannot, and its scene."""
    if outcome.held and outcome.held.has_frame:
        return calls.failing(as_call(experiments, outcome.held, HeldPart.FRAME, off))
    return calls.failing(replays.as_call(experiments, outcome.capture)) if outcome.capture else None


def _with_shapes(experiments: Experiments, whole: FailingRun, cause: Cause, causes: list[Cause], scope: Scope) -> Cause:
    if cause.decisions[0].kind is Kind.FAKE_KERNEL:
        return cause
    others_off = proof.cured(whole, [other for other in causes if other is not cause])
    is_failing = experiments.answer(whole, others_off) is Answer.FAILS
    return shapes.with_shapes_needed(experiments, experiments.scene(others_off), cause, scope) if is_failing else cause


def _lying_fake(experiments: Experiments, outcome: Outcome, scope: Scope, notebook: Notebook) -> Cause | None:
    """The fake kernel that is the real cause, if one is.

    Some lies can be tied to a failure only by breaking the graph and running on, which a held call cannot do. So this
    turns to the capture, or to the script if that is cheap or the op is the user's own.
    """
    mismatches = list(notebook.mismatches.values())
    if not mismatches or not fakes.wants_survey(scope):
        return None
    failing = calls.failing(replays.as_call(experiments, outcome.capture)) if outcome.capture else None
    replay = Replay(str(outcome.capture)) if failing else None
    may_restart = scope.confirm is not False and not scope.go_on and any(lie.custom for lie in mismatches)
    if failing is None and (may_restart or replays.is_affordable(outcome, scope)):
        assert outcome.failure is not None
        plan = structs.replace(reruns.baseline_for(outcome.failure), until=reruns.far_enough(outcome))
        failure = experiments.run([plan])[0].failure
        failing = (
            (experiments, experiments.scene(plan)) if failure and calls.is_same(failure, outcome.failure) else None
        )
    if failing is None or (cause := fakes.guilty_fakes(*failing, mismatches)) is None:
        return None
    proof.confirm(*failing, [cause], cause.control)
    notebook.top, notebook.causes, notebook.replay, notebook.curing_settings = failing[1], [cause], replay, []
    return cause
