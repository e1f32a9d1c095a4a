"""From one failing run to its proven causes, wherever its probes run."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

from torchblame.driver.investigate import proof, upstream
from torchblame.driver.investigate.causes import corruption, forms, layers, settings, shapes
from torchblame.driver.investigate.causes.locate import with_lines
from torchblame.driver.investigate.causes.questions import CAUSES
from torchblame.driver.investigate.experiments import Experiments, InconclusiveError
from torchblame.driver.investigate.explanation import Cause, Explanation, cured
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.driver.investigate.loop import conclusions
from torchblame.driver.investigate.ranking import ranked
from torchblame.driver.search.answer import Answer
from torchblame.model.decisions.decision import namesakes_id
from torchblame.model.decisions.kinds import Kind, Stage, Trait
from torchblame.model.decisions.plan import Plan
from torchblame.model.protocol.held import HoldLostError
from torchblame.model.protocol.probing import StoppedError

MOST_FAULTS = 5

T = TypeVar("T")


def trusting_no_fork(experiments: Experiments, search: Callable[[], T]) -> T:
    """Runs the search, and once more with no forks if a fresh process disagrees with them."""
    try:
        return search()
    except proof.ForkDisagreesError:
        experiments.progress.tell(
            "A fresh process disagrees with the forked ones. Starting again with fresh processes only."
        )
        experiments.fresh_only = True
        return search()


def proven(experiments: Experiments, top: FailingRun, *, in_fresh: bool = True) -> Explanation:
    """Finds every cause of the failure, proves them, and then adds their lines and conditions."""
    causes = proof.necessary(experiments, top, _causes(experiments, top))
    cure = cured(top, causes)
    experiments.announce_cure(cure)
    proof.confirm(experiments, top, causes, cure, in_fresh=in_fresh)
    corruption.rule_out(experiments, top, cure)
    corruption.warn_of_caches(experiments, top, causes)

    flips = []
    try:  # The verdict stands from here on, so running out of time costs only detail.
        for index, cause in enumerate(causes):
            if experiments.scope.includes(Kind.OP):
                causes[index] = cause = with_lines(experiments, cause)
            others_off = cured(top, [other for other in causes if other is not cause])
            causes[index], ids = _with_conditions(experiments, others_off, cause)
            causes[index] = settings.with_settings_found(
                experiments, experiments.failing_run(others_off), causes[index]
            )
            if ids and experiments.answer(top, others_off.without(ids)) is Answer.PASSES:
                flips.append(ids)
    except (StoppedError, HoldLostError, KeyboardInterrupt) as stop:
        experiments.record_stop(stop)
        experiments.note("The search was cut short after the proof, so the source lines may be wider than need be.")
    return Explanation(top, tuple(causes), tuple(flips))


def _causes(experiments: Experiments, top: FailingRun) -> list[Cause]:
    """Removes one cause after another until the script passes, or until one is found behind them all."""
    causes: list[Cause] = []
    remaining: FailingRun | None = top
    while remaining is not None:
        if len(causes) == MOST_FAULTS:
            raise InconclusiveError(f"the script still fails with {MOST_FAULTS} causes removed", experiments.if_flaky)
        found = ranked(conclusions(CAUSES, experiments, remaining))
        rivals = _rivals(experiments, top, remaining, found)
        removal = next(filter(None, (proof.remove(experiments, remaining, cause) for cause in rivals)), None)
        if removal is None:
            raise _unexplained(experiments, top)
        cause, remaining = removal
        causes.append(cause)
        if len(causes) > 1 and (shared := upstream.shared_cause(experiments, top, causes)):
            experiments.learn(f"The script passes with only {shared} off, which the suspects have in common.")
            _tell(experiments, shared)
            return [shared]
        enough = "The script passes with that off." if remaining is None else "With that off, the script still fails."
        experiments.learn(f"Suspect: {cause}, which fails even with all others like it switched off. {enough}")
        _tell(experiments, cause)
    return causes


def _rivals(
    experiments: Experiments, top: FailingRun, remaining: FailingRun, found: Iterable[Cause]
) -> Iterator[Cause]:
    """Yields each cause after those that would explain it better."""
    for cause in found:
        for each in upstream.producer_first(experiments, top, cause):
            yield from forms.form_first(experiments, remaining, each)


def _tell(experiments: Experiments, cause: Cause) -> None:
    places = "".join(f", at {each.file}:{each.line}" for each in cause.decisions[0].source[:1])
    experiments.tell_once(f"Culprit, not yet confirmed: {cause}{places}.")


def _with_conditions(experiments: Experiments, others_off: Plan, cause: Cause) -> tuple[Cause, tuple[str, ...]]:
    """Adds the passes, shapes and settings that it also needs. Returns it, and the ids of settings that cure it."""
    scope, first = experiments.scope, experiments.findings.first
    if cause.kind.has(Trait.SELF_SUFFICIENT):
        return cause, ()
    if scope.includes(Kind.PASS):
        cause = layers.with_rewrites_needed(experiments, cause)
    if cause.kind not in shapes.SYMBOLS and cause.stage not in (Stage.DYNAMO, Stage.COMPILED_AUTOGRAD):
        cause = shapes.with_shapes_needed(experiments, experiments.failing_run(others_off), cause)
    # Several lowerings that fail only together often share a layout. One whose kernel the comparison did not find
    # wrong may only have been given a buffer that is still in use. A setting explains either better.
    was_found_right = first and first.tally and not cause.witness.failure.compiling and not experiments.divergence
    is_vague = cause.kind.has(Trait.COMPUTES_OPS) and (len(cause.decisions) > 1 or was_found_right)
    is_wanted = scope.extra_settings or is_vague or not scope.culprit_only
    if is_wanted and scope.includes(Kind.SETTING) and not cause.kind.has(Trait.CONFIGURES):
        return settings.with_settings_needed(experiments, cause)
    return cause, ()


def with_places(experiments: Experiments, cause: Cause) -> Cause:
    """Adds the decisions behind its `alike`, so that the answer can say where each of them is."""
    alike = set(cause.alike)
    others = (each for each in experiments.met.values() if each.id in alike or namesakes_id(each) in alike)
    return replace(cause, elsewhere=tuple(each for each in others if each not in cause.decisions))


def _unexplained(experiments: Experiments, top: FailingRun) -> InconclusiveError:
    """Returns why no cause was found. That is often a failure that comes and goes, so it looks for one."""
    if any(top.judge(top.plan, experiments.rerun([top.plan])[0]) is not Answer.FAILS for _ in range(4)):
        return experiments.flaky("with the same decisions off, it both failed and passed")
    advice = ["Run again without --only or --stage."] if experiments.scope.kinds or experiments.scope.stage else []
    return InconclusiveError(
        "no decision could be shown to cause the failure",
        *advice,
        "Add settings to flip with --try, or look through `torchblame decisions`.",
        experiments.if_flaky,
    )
