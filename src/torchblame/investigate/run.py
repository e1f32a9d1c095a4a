"""From a script to a diagnosis: the questions in the order that an expert would ask them."""

from collections.abc import Callable
from typing import TypeVar

from msgspec import structs

from torchblame.investigate import (
    corruption,
    layers,
    proof,
    replays,
    reproduce,
    rounding,
    settings,
    shapes,
    toolchain,
    verdicts,
    windows,
)
from torchblame.investigate.explain import OtherStageError, candidates
from torchblame.investigate.findings import Cause, Notebook, Scope
from torchblame.investigate.lab import InconclusiveError, Lab, Scene
from torchblame.investigate.locate import with_lines
from torchblame.model.capture import Capture
from torchblame.model.decision import Kind, Stage
from torchblame.model.diagnosis import Diagnosis, Replay
from torchblame.model.failure import Ending
from torchblame.model.outcome import Outcome
from torchblame.model.plan import AS_IT_IS, COMPARED, Caches, Plan
from torchblame.model.probing import StoppedError
from torchblame.search.answer import Answer

MOST_FAULTS = 5
RESUME = "Run again with --resume to go on from here."


T = TypeVar("T")
Inquiry = Callable[[Lab, Scope, Notebook], Diagnosis]


def investigate(inquiry: Inquiry, lab: Lab, scope: Scope, notebook: Notebook) -> Diagnosis:
    """Always ends in a diagnosis, however the inquiry ends."""
    try:
        diagnosis = inquiry(lab, scope, notebook)
    except InconclusiveError as stop:
        diagnosis = verdicts.inconclusive(notebook, str(stop), stop.advice)
    except StoppedError as stop:
        diagnosis = verdicts.inconclusive(notebook, str(stop), (RESUME,))
    except KeyboardInterrupt:
        diagnosis = verdicts.inconclusive(notebook, "the search was interrupted", (RESUME,))
    return verdicts.completed(diagnosis, notebook, lab)


def find_cause(lab: Lab, scope: Scope, notebook: Notebook) -> Diagnosis:
    lab.progress.question("Does the script fail as it is?")
    plan = COMPARED if scope.compare else AS_IT_IS
    first = notebook.first = lab.run([plan])[0]
    if first.failure is None:
        if first.void or not first.backends or not first.tally:
            raise nothing_to_chase(lab, first)
        return rounding.healthy(first.tally, whole_callable=scope.whole_callable)

    toolchain.rule_out(lab, first)
    is_compilers = first.called_compile and first.failure.ending is not Ending.TIMEOUT
    if is_compilers and (not first.capture or replays.is_affordable(first, scope)):
        lab.prober.stand_by()
    if first.capture:
        try:
            return _in_capture(lab, first, first.capture, scope, notebook)
        except OtherStageError:
            raise
        except (InconclusiveError, proof.ForkDisagreesError) as stop:
            notebook.forget_the_replay(str(stop))
            lab.progress.tell(notebook.notes[-1])
    elif first.failure.ending is Ending.WRONG:
        notebook.forget_the_replay("there is no capture of the wrong call")

    if own_fault := reproduce.own_fault(lab, first, notebook):
        return own_fault
    return _trusting_no_fork(
        lab, lambda: _blame(lab, reproduce.reproduce(lab, Scene(plan, first), notebook), scope, notebook)
    )


def cause_in(capture: Capture) -> Inquiry:
    """For a capture whose script is not at hand."""

    def inquiry(lab: Lab, scope: Scope, notebook: Notebook) -> Diagnosis:
        return verdicts.fault(*_search_replay(lab, capture, scope, notebook))

    return inquiry


def _in_capture(lab: Lab, first: Outcome, capture: Capture, scope: Scope, notebook: Notebook) -> Diagnosis:
    causes, cure = _search_replay(lab, capture, scope, notebook)
    if replays.is_affordable(first, scope) and not notebook.interrupted:
        try:
            causes, cure = replays.confirm_on_script(lab, first, capture, causes)
            notebook.causes, notebook.replay = causes, Replay(str(capture), confirmed=True)
        except replays.TooLongError as stop:
            assert notebook.top is not None
            replay = lab.replaying(capture.program)
            proof.show_in_fresh(replay, notebook.top, cure, replay.rerun([], fresh=[cure])[0])
            notebook.replay = Replay(str(capture), unfinished=str(stop))
        except (StoppedError, KeyboardInterrupt) as stop:
            notebook.interrupted = isinstance(stop, KeyboardInterrupt)
    return verdicts.fault(causes, cure)


def _search_replay(lab: Lab, capture: Capture, scope: Scope, notebook: Notebook) -> tuple[list[Cause], Plan]:
    notebook.capture = capture
    replay = lab.replaying(capture.program)
    script_follows = bool(notebook.first and replays.is_affordable(notebook.first, scope))

    if notebook.first:
        until = reproduce.far_enough(notebook.first)
        replay.announce_cure = lambda plan: lab.prober.expect(structs.replace(plan, until=until))

    def search() -> tuple[list[Cause], Plan]:
        top = replays.reproduce(replay, capture, scope, notebook)
        causes = _in_window(replay, top, capture, scope, notebook)
        if causes is None:  # Otherwise the whole replay has been seen to pass, with the cure.
            replays.require_sound(replay, top.plan, capture)
            return _proven(replay, top, scope, notebook, in_fresh=not script_follows)
        cure = proof.cured(top, causes)
        if not script_follows:
            proof.show_in_fresh(replay, top, cure, replay.rerun([], fresh=[cure])[0])
        notebook.top, notebook.causes = top, causes
        return causes, cure

    return _trusting_no_fork(replay, search)


def _in_window(lab: Lab, top: Scene, capture: Capture, scope: Scope, notebook: Notebook) -> list[Cause] | None:
    if (narrowed := windows.around_hint(lab, top, capture.program)) is None:
        return None
    aside = Notebook(notebook.first, ladder=dict(notebook.ladder))
    try:
        causes, _ = _proven(*narrowed, scope, aside, in_fresh=False)
    except InconclusiveError:
        return None
    if aside.interrupted:
        raise KeyboardInterrupt
    if (found := windows.in_the_whole(lab, top, causes)) is not None:
        notebook.ladder, notebook.mismatches, notebook.coverage = aside.ladder, aside.mismatches, aside.coverage
        notebook.notes += aside.notes
        flips = aside.curing_settings
        notebook.curing_settings = [ids for ids in flips if lab.answer(top, top.plan.without(ids)) is Answer.PASSES]
    return found


def _trusting_no_fork(lab: Lab, search: Callable[[], T]) -> T:
    try:
        return search()
    except proof.ForkDisagreesError:
        lab.progress.tell("A fresh process disagrees with the forked ones. Starting again with fresh processes only.")
        lab.fresh_only = True
        return search()


def _blame(lab: Lab, top: Scene, scope: Scope, notebook: Notebook) -> Diagnosis:
    if top.plan.caches is Caches.USER:
        stale = reproduce.stale_entry(top)
        proof.confirm(lab, top, [stale], stale.control)
        corruption.warn_of_caches(top, [stale], notebook)
        return verdicts.fault([stale], stale.control)

    tally = notebook.first.tally if notebook.first else None
    if top.failure.could_be_a_check and tally and tally.compared:
        top, tally = rounding.looked_at_closely(lab, top)
    if top.failure.could_be_a_check and (expected := rounding.expected_difference(lab, top, tally)):
        notebook.tally = tally
        return expected
    return verdicts.fault(*_proven(lab, top, scope, notebook))


def _proven(
    lab: Lab, top: Scene, scope: Scope, notebook: Notebook, *, in_fresh: bool = True
) -> tuple[list[Cause], Plan]:
    """The causes, and the plan that passes with only those off."""
    causes = proof.necessary(lab, top, _causes(lab, top, scope, notebook))
    cure = proof.cured(top, causes)
    lab.announce_cure(cure)
    proof.confirm(lab, top, causes, cure, in_fresh=in_fresh)
    corruption.rule_out(lab, top, cure, scope)
    corruption.warn_of_caches(top, causes, notebook)
    notebook.top, notebook.causes = top, causes

    # The verdict stands from here on, so running out of time costs only detail.
    try:
        for index, cause in enumerate(causes):
            causes[index] = cause = with_lines(lab, cause) if not scope.kinds or Kind.OP in scope.kinds else cause
            others = proof.cured(top, [other for other in causes if other is not cause])
            causes[index] = _with_conditions(lab, top, others, cause, scope, notebook)
    except (StoppedError, KeyboardInterrupt) as stop:
        notebook.interrupted = isinstance(stop, KeyboardInterrupt)
        notebook.notes.append(
            "The search was cut short after the proof, so the source lines may be wider than need be."
        )
    return causes, cure


def _causes(lab: Lab, top: Scene, scope: Scope, notebook: Notebook) -> list[Cause]:
    """Removes one cause after another until the script passes."""
    causes: list[Cause] = []
    remaining: Scene | None = top
    while remaining is not None:
        if len(causes) == MOST_FAULTS:
            raise InconclusiveError(f"the script still fails with {MOST_FAULTS} separate causes removed", lab.if_flaky)
        removals = (proof.remove(lab, remaining, cause) for cause in candidates(lab, remaining, scope, notebook))
        removal = next(filter(None, removals), None)
        if removal is None:
            raise _unexplained(lab, top, scope)
        cause, remaining = removal
        causes.append(cause)
        enough = "The script passes with that off." if remaining is None else "With that off, the script still fails."
        notebook.learned.append(f"Suspect: {cause}, which fails with the others of its kind off. {enough}")
    return causes


def _with_conditions(lab: Lab, top: Scene, others_off: Plan, cause: Cause, scope: Scope, notebook: Notebook) -> Cause:
    kind = cause.decisions[0].kind
    if kind is Kind.FAKE_KERNEL:
        return cause
    if scope.includes(Kind.PASS):
        cause = layers.with_rewrites_needed(lab, cause)
    if kind not in shapes.KINDS and cause.stage not in (Stage.DYNAMO, Stage.COMPILED_AUTOGRAD):
        cause = shapes.with_shapes_needed(lab, lab.scene(others_off), cause, scope)
    # Several lowerings that fail only together often share a layout. One whose kernel the comparison did not find
    # wrong may only have been given a buffer that is still in use. A setting explains either better.
    was_compared = notebook.first and notebook.first.tally and not cause.witness.failure.compiling
    vague = kind is Kind.LOWERING and (len(cause.decisions) > 1 or (was_compared and not lab.divergence))
    wanted = scope.extra_settings or vague or not scope.culprit_only
    if wanted and scope.includes(Kind.SETTING) and kind not in (Kind.SETTING, Kind.CACHE):
        cause, ids = settings.with_settings_needed(lab, cause, scope)
        if ids and lab.answer(top, others_off.without(ids)) is Answer.PASSES:
            notebook.curing_settings.append(ids)
    return cause


def nothing_to_chase(lab: Lab, first: Outcome) -> InconclusiveError:
    if first.void:
        last_words = [f"Its output ends with: {line}" for line in first.output.strip().splitlines()[-1:]]
        return InconclusiveError(f"the first run proved nothing: {first.void}", *last_words)
    if not first.backends:
        did = (
            "calls torch.compile, but no graph was ever compiled"
            if first.called_compile
            else "never calls torch.compile"
        )
        return InconclusiveError(
            f"the script {did}, so there is nothing to examine",
            "Check that the compiled function is called, and that TORCHDYNAMO_DISABLE or the like is not set.",
            "A command must run a Python that has torchblame installed, without -I, -E or -S.",
        )
    return InconclusiveError(
        "the script passes, and none of its compiled calls was compared with eager",
        "Make it fail when the result is wrong, such as with torch.testing.assert_close against eager.",
        lab.if_flaky,
    )


def _unexplained(lab: Lab, top: Scene, scope: Scope) -> InconclusiveError:
    """A search that finds nothing is often a search that was lied to."""
    if any(top.judge(top.plan, lab.rerun([top.plan])[0]) is not Answer.FAILS for _ in range(4)):
        return lab.flaky("the same plan both failed and passed")
    advice = ["Run again without --only or --stage."] if scope.kinds or scope.stage else []
    return InconclusiveError(
        "no decision could be shown to cause the failure",
        *advice,
        "Add settings to flip with --try, or look through `torchblame decisions`.",
        lab.if_flaky,
    )
