"""Holds each cause against the script as it really runs."""

from collections.abc import Sequence
from dataclasses import replace

from torchblame.driver.investigate.causes.layers import without_rewrites
from torchblame.driver.investigate.experiments import Experiments, InconclusiveError
from torchblame.driver.investigate.explanation import Cause, cured
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.driver.search.answer import Answer
from torchblame.driver.search.minimise import smallest_cure
from torchblame.model.decisions.decision import namesakes_id
from torchblame.model.decisions.kinds import Trait
from torchblame.model.decisions.plan import Plan
from torchblame.model.failure import Ending
from torchblame.model.protocol.held import HoldLostError
from torchblame.model.protocol.outcome import Outcome

# How often the proof is run again. These keep a failure that comes and goes from faking one; a test simulates that.
LEAST_FAILURES, CONTROL_RUNS = 9, 3
JOINT_RUNS = 5
"""Luck tends to add a bystander to the real culprit, so a cause of several decisions is held to more."""


class ForkDisagreesError(Exception):
    """A fresh process does not behave as the forked probes did, so what they showed cannot be trusted."""

    def __str__(self) -> str:
        return "a fresh process disagrees with the forked ones"


DEAD_ENDS = (InconclusiveError, HoldLostError, ForkDisagreesError)
"""These end a search in one place, which another may take up."""


def remove(experiments: Experiments, top: FailingRun, cause: Cause) -> tuple[Cause, FailingRun | None] | None:
    """Switches the cause off with everything else on. Returns the cause and what still fails, if anything does.

    None means that this shows nothing, because the switch never fired.
    """
    experiments.progress.question("Does the script pass with only that off?")
    plan = top.plan.without(cause.ids)
    wrong_kernels = sum(kernel.wrong for kernel in experiments.kernels)
    if not top.plan.off and not _alike(top, top.outcome, cause) and wrong_kernels < 2:
        experiments.announce_cure(plan)
    experiments.run_ahead(plan, [*_repeats(experiments, [cause]), *filter(None, [without_rewrites(cause)])])
    outcome = experiments.run([plan])[0]
    answer = top.judge(plan, outcome)
    if answer is Answer.PASSES:
        return cause, None
    # One bad lowering goes wrong in every layer of a model, and finding each would teach nothing.
    for alike in _alike(top, outcome, cause):
        if experiments.answer(top, plan.without(alike)) is Answer.PASSES:
            return replace(cause, alike=alike), None
    # Likewise the batch size of each input: the failure needs any one of them to be symbolic.
    if cause.kind.has(Trait.ANY_ONE_FAILS) and answer is Answer.FAILS:
        rest = [decision.id for decision in outcome.of(cause.kind)]
        if more := smallest_cure(rest, experiments.asker(top, plan.without), width=experiments.width):
            return replace(cause, alike=more), None
    if answer is Answer.VOID or set(cause.ids).isdisjoint(outcome.refused):
        return None
    return cause, FailingRun(plan, outcome)


def necessary(experiments: Experiments, top: FailingRun, causes: list[Cause]) -> list[Cause]:
    """Drops any cause that the script passes without removing: that one showed only with other decisions off."""
    for cause in list(causes):
        others = [other for other in causes if other is not cause]
        if others and experiments.answer(top, cured(top, others)) is Answer.PASSES:
            causes = others
    return causes


def confirm(
    experiments: Experiments, top: FailingRun, causes: Sequence[Cause], cure: Plan, *, in_fresh: bool = True
) -> None:
    """Runs everything that the verdict rests on again, since the search kept whatever happened to suit it.

    Without `in_fresh`, it is up to the caller to show the cure in a fresh process.
    """
    experiments.progress.question("Does the proof hold when it is run again?")
    claims, plans = _claims(causes), _repeats(experiments, causes)
    if experiments.repeat > 1 and cure not in claims:
        claims[cure], plans = (top, Answer.PASSES), [cure, *plans]
    if in_fresh and experiments.is_held and experiments.run([cure])[0].fresh:
        in_fresh = False  # It has already been shown in place.
    fresh = [cure] if in_fresh else []
    outcomes = experiments.rerun(plans, fresh=fresh)
    for plan, outcome in zip(plans, outcomes[len(fresh) :], strict=True):
        _check(experiments, *claims[plan], plan, outcome)
    if in_fresh:
        show_in_fresh(experiments, top, cure, outcomes[0])


def show_in_fresh(experiments: Experiments, top: FailingRun, cure: Plan, fresh: Outcome) -> None:
    if fresh.failure and not experiments.run([cure])[0].fresh:
        raise ForkDisagreesError
    _check(experiments, top, Answer.PASSES, cure, fresh)
    _rule_out_slowness(top, fresh)


def _claims(causes: Sequence[Cause]) -> dict[Plan, tuple[FailingRun, Answer]]:
    claims: dict[Plan, tuple[FailingRun, Answer]] = {}
    for cause in causes:
        claims |= dict.fromkeys(cause.controls, (cause.witness, Answer.PASSES))
        claims[cause.witness.plan] = cause.witness, Answer.FAILS
    return claims


def _repeats(experiments: Experiments, causes: Sequence[Cause]) -> list[Plan]:
    """Returns each plan of the proof, as often as it must be run again."""
    joint = any(len(cause.decisions) > 1 for cause in causes)
    is_foretold = all(cause.is_foretold for cause in causes)

    def times(run: FailingRun, expected: Answer) -> int:
        if experiments.repeat > 1 or is_foretold or (expected is Answer.FAILS and run.failure.ending is Ending.TIMEOUT):
            return 1
        least = max(1, LEAST_FAILURES - experiments.failures) if expected is Answer.FAILS else CONTROL_RUNS
        return max(least, JOINT_RUNS) if joint else least

    return [plan for plan, claim in _claims(causes).items() for _ in range(times(*claim))]


def _check(experiments: Experiments, run: FailingRun, expected: Answer, plan: Plan, outcome: Outcome) -> None:
    answer = run.judge(plan, outcome)
    if answer is Answer.VOID:
        raise InconclusiveError(f"the proof could not be run again: {outcome.void or 'a switch did not fire'}")
    if answer is not expected:
        raise experiments.flaky(
            f"with the same decisions off, it {expected.value} in one run and {answer.value} in the next"
        )


def _rule_out_slowness(top: FailingRun, passing: Outcome) -> None:
    if top.failure.ending is Ending.TIMEOUT and passing.seconds > top.outcome.seconds * 2 / 3:
        took = f"{passing.seconds:.0f} s of the {top.failure.what}"
        raise InconclusiveError(
            f"the script may be slow and not stuck: a passing run took {took}",
            "Run again with a larger --timeout.",
        )


def _alike(top: FailingRun, still_failing: Outcome, cause: Cause) -> list[tuple[str, ...]]:
    """Returns the other decisions with the same kind and name: those on the same line, and then all of them."""
    guilty = [decision for decision in cause.decisions if not decision.kind.has(Trait.WHOLE_GRAPH)]
    others = [d for d in (*top.outcome.decisions, *still_failing.decisions) if d.id not in cause.ids]
    same_name = [d for d in others if any(namesakes_id(d) == namesakes_id(g) for g in guilty)]
    lines = {(source.file, source.line) for decision in guilty for source in decision.source[:1]}
    same_line = [d for d in same_name if any((source.file, source.line) in lines for source in d.source[:1])]
    groups = (tuple(dict.fromkeys(decision.id for decision in group)) for group in (same_line, same_name))
    return [group for group in dict.fromkeys(groups) if group]
