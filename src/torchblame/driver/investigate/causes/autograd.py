"""Does it need compiled autograd? If so, is the fault in capturing the backward, or in compiling what was captured?"""

from dataclasses import replace

from msgspec import structs

from torchblame.driver.investigate.causes.shapes import guilty_shapes
from torchblame.driver.investigate.experiments import Experiments, FailingRun
from torchblame.driver.investigate.findings import Cause, Scope
from torchblame.driver.search.answer import Answer
from torchblame.model.decisions.decision import CAPTURE, COMPILE_CAPTURED, Decision, Kind, Stage
from torchblame.model.decisions.plan import Watch
from torchblame.model.protocol.outcome import Flow
from torchblame.model.source import distinct

_AGREEMENT = 1e-3


def needing_compiled_autograd(experiments: Experiments, top: FailingRun) -> FailingRun | None:
    """If the failure needs it: the same scene, with each autograd node knowing the line of its forward."""
    if not top.decisions(Kind.COMPILED_AUTOGRAD):
        return None
    experiments.progress.question("Does it need compiled autograd?")
    traced = top.plan.watching(Watch.FORWARD_LINES)
    without, with_lines = experiments.answers(top, [top.plan.without([CAPTURE]), traced])
    if without is not Answer.PASSES:
        return None
    return experiments.scene(traced) if with_lines is Answer.FAILS else top


def guilty_capture(experiments: Experiments, scene: FailingRun, scope: Scope) -> Cause | None:
    """The cause, if the captured graph goes wrong even when it is run eagerly."""
    experiments.progress.question("Is it in capturing the backward, or in compiling it?")
    plan = scene.plan.without([COMPILE_CAPTURED])
    outcome = experiments.run([plan])[0]
    # The symptom changes when the graph is run and not traced, so any failure counts.
    if outcome.failure is None:
        return None
    witness = FailingRun(plan, outcome)
    shapes = guilty_shapes(experiments, witness, scope)
    if shapes and shapes.decisions[0].kind is Kind.DUCK_SIZING:
        return replace(shapes, stage=Stage.COMPILED_AUTOGRAD)
    capture = decision(witness, CAPTURE)
    capture = capture if capture.ops else _where_gradients_part(experiments, witness, capture)
    if capture.ops:
        capture = structs.replace(capture, name=f"{capture.name}, at {capture.ops[0]}")
    return Cause((capture,), Stage.COMPILED_AUTOGRAD, witness, (plan.without([CAPTURE]),))


def compiling_as_cause(scene: FailingRun) -> Cause:
    control = scene.plan.without([COMPILE_CAPTURED])
    return Cause((decision(scene, COMPILE_CAPTURED),), Stage.COMPILED_AUTOGRAD, scene, (control,))


def decision(scene: FailingRun, id: str) -> Decision:
    return next(found for found in scene.decisions(Kind.COMPILED_AUTOGRAD) if found.id == id)


def _where_gradients_part(experiments: Experiments, witness: FailingRun, capture: Decision) -> Decision:
    """Follows the gradients through the captured graph and through the ordinary engine, to the first that differs."""
    experiments.progress.question("At which autograd node do the gradients part?")
    watched = witness.plan.watching(Watch.GRADIENTS)
    captured, ordinary = experiments.run([watched, watched.without([CAPTURE])])
    if witness.judge(watched, captured) is not Answer.FAILS or not ordinary.passed:
        return capture
    seen = {flow.place: flow for flow in captured.flows}
    expected = sorted(ordinary.flows, key=lambda flow: flow.place)
    first = next((flow for flow in expected if flow.place in seen and _differ(flow, seen[flow.place])), None)
    # If the very first gradient differs, the two runs were not given the same data.
    if first is None or first is expected[0]:
        return capture
    detail = f"the gradient {first.side} this node is the first that differs from the ordinary engine's"
    if first.side == "into":
        detail += ", so look at the hooks on its tensor and at the summing of gradients"
    return structs.replace(capture, ops=(first.node,), source=distinct([*first.source, *capture.source]), detail=detail)


def _differ(one: Flow, other: Flow) -> bool:
    scale = max(map(abs, (*one.digest, *other.digest)), default=0.0)
    pairs = zip(one.digest, other.digest, strict=False)
    return any(abs(a - b) > _AGREEMENT * scale for a, b in pairs)
