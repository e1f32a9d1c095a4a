"""Where in the backward pass does compiled autograd's capture go wrong: at which node, or on which line of a hook?"""

from collections.abc import Callable, Sequence

from msgspec import structs

from torchblame.driver.investigate.experiments import Experiments
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.driver.search.answer import Answer
from torchblame.driver.search.boundary import first_true
from torchblame.model.checks.tolerances import SINGLE
from torchblame.model.decisions.decision import CAPTURE, Decision
from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import Plan, Watch
from torchblame.model.protocol.outcome import Flow, Outcome
from torchblame.model.source import distinct


def located(experiments: Experiments, witness: FailingRun, capture: Decision) -> Decision:
    """Returns the capture with the hook or the autograd node at which it goes wrong, if one can be found."""
    experiments.progress.question("At which autograd node do the gradients part?")
    watched = witness.plan.watching(Watch.GRADIENTS)
    captured, ordinary = experiments.run([watched, watched.without([CAPTURE])])
    if witness.judge(watched, captured) is not Answer.FAILS or not ordinary.passed:
        return capture
    first = None if capture.ops else _first_apart(captured, ordinary)
    # If the very first gradient differs, the two runs were not given the same data.
    if first and first.place > min(flow.place for flow in ordinary.flows):
        detail = f"the gradient {first.side} this node is the first that differs from the ordinary engine's"
        source = distinct([*first.source, *capture.source])
        capture = structs.replace(capture, ops=(first.node,), source=source, detail=detail)
    else:
        first = None

    def shows(plan: Plan) -> Answer:
        # The script may pass only because a hook no longer records what it checks. The gradients are surer.
        if first is None:
            return experiments.answer(witness, plan)
        one, other = experiments.run([plan, plan.without([CAPTURE])])
        if not one.flows or len(one.flows) != len(other.flows):
            return Answer.VOID
        return Answer.FAILS if _first_apart(one, other) else Answer.PASSES

    if (hook := _guilty_hook(experiments, watched, captured.of(Kind.HOOK), shows)) is None:
        return capture
    ops, source = tuple(dict.fromkeys([hook.name, *capture.ops])), distinct([*hook.source, *capture.source])
    detail = f"the two engines agree {'if the hook ends before this line' if hook.parent else 'without this hook'}"
    return structs.replace(capture, ops=ops, source=source, detail=detail)


def _guilty_hook(
    experiments: Experiments, plan: Plan, steps: Sequence[Decision], shows: Callable[[Plan], Answer]
) -> Decision | None:
    """Finds the first step of the hooks with which the failure shows: a line, or else registering one at all."""
    if not steps:
        return None
    experiments.progress.question("Does it need a hook, and which line of it?")
    plans = [plan.only([Kind.HOOK], [step.id for step in steps[:count]]) for count in range(len(steps) + 1)]
    if shows(plans[0]) is not Answer.PASSES:
        return None
    count = first_true(lambda counts: [shows(plans[n]) is Answer.FAILS for n in counts], 0, len(steps))
    is_shown = shows(plans[count]) is Answer.FAILS and shows(plans[count - 1]) is Answer.PASSES
    return steps[count - 1] if is_shown else None


def _first_apart(captured: Outcome, ordinary: Outcome) -> Flow | None:
    seen = {flow.place: flow for flow in captured.flows}
    expected = sorted(ordinary.flows, key=lambda flow: flow.place)
    return next((flow for flow in expected if flow.place in seen and _differ(flow, seen[flow.place])), None)


def _differ(one: Flow, other: Flow) -> bool:
    scale = max(map(abs, (*one.digest, *other.digest)), default=0.0)
    pairs = zip(one.digest, other.digest, strict=False)
    return any(abs(a - b) > SINGLE.without_reference * scale for a, b in pairs)
