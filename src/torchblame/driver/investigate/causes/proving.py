"""From one failing scene to its proven causes, wherever its probes run."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from torchblame.driver.investigate import proof, verdicts
from torchblame.driver.investigate.causes import corruption, layers, settings, shapes
from torchblame.driver.investigate.causes.locate import with_lines
from torchblame.driver.investigate.causes.questions import candidates
from torchblame.driver.investigate.experiments import Experiments, FailingRun, InconclusiveError
from torchblame.driver.investigate.findings import Cause, Notebook, Scope
from torchblame.driver.investigate.job import reruns, rounding
from torchblame.driver.search.answer import Answer
from torchblame.model.decisions.decision import Kind, Stage, namesakes_id
from torchblame.model.decisions.plan import Caches, Plan
from torchblame.model.diagnosis import Diagnosis
from torchblame.model.protocol.held import HoldLostError
from torchblame.model.protocol.probing import StoppedError

MOST_FAULTS = 5

T = TypeVar("T")


def trusting_no_fork(experiments: Experiments, search: Callable[[], T]) -> T:
    try:
        return search()
    except proof.ForkDisagreesError:
        experiments.progress.tell(
            "A fresh process disagrees with the forked ones. Starting again with fresh processes only."
        )
        experiments.fresh_only = True
        return search()


def blame(experiments: Experiments, top: FailingRun, scope: Scope, notebook: Notebook) -> Diagnosis:
    if top.plan.caches is Caches.USER:
        stale = reruns.stale_entry(top)
        proof.confirm(experiments, top, [stale], stale.control)
        corruption.warn_of_caches(top, [stale], notebook)
        return verdicts.fault([stale], stale.control)

    tally = notebook.first.tally if notebook.first else None
    if top.failure.could_be_a_check and tally and tally.compared:
        top, tally = rounding.looked_at_closely(experiments, top)
    if top.failure.could_be_a_check and (expected := rounding.expected_difference(experiments, top, tally)):
        notebook.tally = tally
        return expected
    causes, cure = proven(experiments, top, scope, notebook)
    return verdicts.fault([with_places(experiments, cause) for cause in causes], cure)


def proven(
    experiments: Experiments, top: FailingRun, scope: Scope, notebook: Notebook, *, in_fresh: bool = True
) -> tuple[list[Cause], Plan]:
    """The causes, and the plan that passes with only those off."""
    causes = proof.necessary(experiments, top, _causes(experiments, top, scope, notebook))
    cure = proof.cured(top, causes)
    experiments.announce_cure(cure)
    proof.confirm(experiments, top, causes, cure, in_fresh=in_fresh)
    corruption.rule_out(experiments, top, cure, scope)
    corruption.warn_of_caches(top, causes, notebook)
    notebook.top, notebook.causes = top, causes

    # The verdict stands from here on, so running out of time costs only detail.
    try:
        for index, cause in enumerate(causes):
            causes[index] = cause = (
                with_lines(experiments, cause) if not scope.kinds or Kind.OP in scope.kinds else cause
            )
            others = proof.cured(top, [other for other in causes if other is not cause])
            causes[index] = _with_conditions(experiments, top, others, cause, scope, notebook)
    except (StoppedError, HoldLostError, KeyboardInterrupt) as stop:
        notebook.interrupted = isinstance(stop, KeyboardInterrupt)
        notebook.notes.append(
            "The search was cut short after the proof, so the source lines may be wider than need be."
        )
    return causes, cure


def _causes(experiments: Experiments, top: FailingRun, scope: Scope, notebook: Notebook) -> list[Cause]:
    """Removes one cause after another until the script passes."""
    causes: list[Cause] = []
    remaining: FailingRun | None = top
    while remaining is not None:
        if len(causes) == MOST_FAULTS:
            raise InconclusiveError(
                f"the script still fails with {MOST_FAULTS} separate causes removed", experiments.if_flaky
            )
        removals = (
            proof.remove(experiments, remaining, cause) for cause in candidates(experiments, remaining, scope, notebook)
        )
        removal = next(filter(None, removals), None)
        if removal is None:
            raise _unexplained(experiments, top, scope)
        cause, remaining = removal
        causes.append(cause)
        enough = "The script passes with that off." if remaining is None else "With that off, the script still fails."
        notebook.learned.append(f"Suspect: {cause}, which fails with the others of its kind off. {enough}")
        places = "".join(f", at {each.file}:{each.line}" for each in cause.decisions[0].source[:1])
        experiments.tell_once(f"Culprit, not yet confirmed: {cause}{places}.")
    return causes


def _with_conditions(
    experiments: Experiments, top: FailingRun, others_off: Plan, cause: Cause, scope: Scope, notebook: Notebook
) -> Cause:
    kind = cause.decisions[0].kind
    if kind is Kind.FAKE_KERNEL:
        return cause
    if scope.includes(Kind.PASS):
        cause = layers.with_rewrites_needed(experiments, cause)
    if kind not in shapes.KINDS and cause.stage not in (Stage.DYNAMO, Stage.COMPILED_AUTOGRAD):
        cause = shapes.with_shapes_needed(experiments, experiments.scene(others_off), cause, scope)
    # Several lowerings that fail only together often share a layout. One whose kernel the comparison did not find
    # wrong may only have been given a buffer that is still in use. A setting explains either better.
    was_compared = notebook.first and notebook.first.tally and not cause.witness.failure.compiling
    vague = kind is Kind.LOWERING and (len(cause.decisions) > 1 or (was_compared and not experiments.divergence))
    wanted = scope.extra_settings or vague or not scope.culprit_only
    if wanted and scope.includes(Kind.SETTING) and kind not in (Kind.SETTING, Kind.CACHE):
        cause, ids = settings.with_settings_needed(experiments, cause, scope)
        if ids and experiments.answer(top, others_off.without(ids)) is Answer.PASSES:
            notebook.curing_settings.append(ids)
    return cause


def with_places(experiments: Experiments, cause: Cause) -> Cause:
    """Adds the decisions behind its `alike`, so that the answer can say where each of them is."""
    alike = set(cause.alike)
    others = (each for each in experiments.met.values() if each.id in alike or namesakes_id(each) in alike)
    return replace(cause, elsewhere=tuple(each for each in others if each not in cause.decisions))


def _unexplained(experiments: Experiments, top: FailingRun, scope: Scope) -> InconclusiveError:
    """A search that finds nothing is often a search that was lied to."""
    if any(top.judge(top.plan, experiments.rerun([top.plan])[0]) is not Answer.FAILS for _ in range(4)):
        return experiments.flaky("the same plan both failed and passed")
    advice = ["Run again without --only or --stage."] if scope.kinds or scope.stage else []
    return InconclusiveError(
        "no decision could be shown to cause the failure",
        *advice,
        "Add settings to flip with --try, or look through `torchblame decisions`.",
        experiments.if_flaky,
    )
