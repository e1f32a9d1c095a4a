"""Is it a higher-order op, and if so, which op in its body?"""

from collections.abc import Callable
from dataclasses import replace

from torchblame.driver.investigate.causes.ladder import stage_of
from torchblame.driver.investigate.causes.layers import search_layer
from torchblame.driver.investigate.experiments import Experiments
from torchblame.driver.investigate.explanation import Cause
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.driver.search.answer import Answer
from torchblame.driver.search.minimise import LARGEST_SET
from torchblame.model.decisions.kinds import Kind, Lines, Stage

Ask = Callable[[Experiments, FailingRun], Cause | FailingRun | None]


def guilty_higher_order_op(experiments: Experiments, run: FailingRun) -> Cause | None:
    """Finds the region, checkpoint or autograd.Function that Dynamo gets wrong."""
    if not run.decisions(Kind.HIGHER_ORDER_OP):
        return None
    experiments.progress.question("Is it a higher-order op?")
    if experiments.answer(run, run.plan.only([Kind.HIGHER_ORDER_OP])) is not Answer.PASSES:
        return None
    cause = search_layer(experiments, run, (Kind.HIGHER_ORDER_OP,))[0]
    # An error in tracing has a statement, which says more.
    return cause and replace(cause, stage=Stage.DYNAMO, gives_way_to=Kind.STATEMENT if run.failure.compiling else None)


def looking_inside(ask: Ask) -> Ask:
    """Returns the same question, whose answer is an op in a body where it would have been the call of that body."""

    def ask_further(experiments: Experiments, run: FailingRun) -> Cause | FailingRun | None:
        cause = ask(experiments, run)
        if not isinstance(cause, Cause) or not experiments.scope.includes(Kind.BODY_OP):
            return cause
        if cause.kind is Kind.OP:
            return guilty_body_op(experiments, cause.witness) or cause
        if _is_torchs_own_work(cause, run):
            return guilty_body_op(experiments, run, most=len(cause.decisions)) or cause
        return cause

    return ask_further


def guilty_body_op(experiments: Experiments, run: FailingRun, most: int = LARGEST_SET) -> Cause | None:
    """Finds the ops that fail with the rest of all bodies eager. If it takes every op, no op is to blame."""
    if not run.decisions(Kind.BODY_OP):
        return None
    # An op that was part of flex_attention's kernel gets a lowering of its own, which must be on.
    lowered = experiments.still_failing(run, run.plan.reopened([Kind.LOWERING])) or run
    cause = search_layer(experiments, lowered, (Kind.BODY_OP,))[0]
    if cause is None or len(cause.decisions) > most or len(cause.decisions) == len(lowered.decisions(Kind.BODY_OP)) > 1:
        return None
    is_cured = experiments.answer(lowered, lowered.plan.without(cause.ids)) is Answer.PASSES
    return replace(cause, stage=stage_of(run)) if is_cured else None


def _is_torchs_own_work(cause: Cause, run: FailingRun) -> bool:
    """Whether it is about what torch makes of a body: several decisions there, or one on the line of the call."""
    ops = [op for op in run.decisions(Kind.BODY_OP) if op.source]
    lines = {op.source[-1] for op in ops} | {op.source[0] for op in ops if len(cause.decisions) > 1}
    return cause.kind.row.lines is Lines.OWN and all(not lines.isdisjoint(each.source[:1]) for each in cause.decisions)
