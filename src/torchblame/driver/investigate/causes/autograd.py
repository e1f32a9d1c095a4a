"""Does it need compiled autograd? If so, is the fault in capturing the backward, or in compiling what was captured?"""

from dataclasses import replace

from msgspec import structs

from torchblame.driver.investigate.causes.ladder import require_stage
from torchblame.driver.investigate.causes.shapes import guilty_shapes
from torchblame.driver.investigate.experiments import Experiments
from torchblame.driver.investigate.explanation import Cause
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.driver.search.answer import Answer
from torchblame.model.checks.tolerances import SINGLE
from torchblame.model.decisions.decision import CAPTURE, COMPILE_CAPTURED, Decision
from torchblame.model.decisions.kinds import Kind, Stage
from torchblame.model.decisions.plan import Watch
from torchblame.model.protocol.outcome import Flow
from torchblame.model.source import distinct


def needing_compiled_autograd(experiments: Experiments, top: FailingRun) -> FailingRun | None:
    """Returns, if the failure needs it, the same run with each autograd node knowing the line of its forward."""
    if not top.decisions(Kind.COMPILED_AUTOGRAD):
        return None
    experiments.progress.question("Does it need compiled autograd?")
    traced = top.plan.watching(Watch.FORWARD_LINES)
    without, with_lines = experiments.answers(top, [top.plan.without([CAPTURE]), traced])
    if without is not Answer.PASSES:
        return None
    experiments.learn("It fails only with compiled autograd.")
    return experiments.failing_run(traced) if with_lines is Answer.FAILS else top


def guilty_capture(experiments: Experiments, run: FailingRun) -> Cause | FailingRun:
    """Blames the capture if its graph goes wrong even when it is run eagerly. Otherwise it is only a condition."""
    experiments.progress.question("Is it in capturing the backward, or in compiling it?")
    plan = run.plan.without([COMPILE_CAPTURED])
    outcome = experiments.run([plan])[0]
    # The symptom changes when the graph is run and not traced, so any failure counts.
    if outcome.failure is None:
        return replace(run, needs=(_decision(run, CAPTURE),))
    require_stage(Stage.COMPILED_AUTOGRAD, experiments.scope.stage)
    witness = FailingRun(plan, outcome)
    shapes = guilty_shapes(experiments, witness)
    if shapes and shapes.kind is Kind.DUCK_SIZING:
        return replace(shapes, stage=Stage.COMPILED_AUTOGRAD)
    capture = _decision(witness, CAPTURE)
    capture = capture if capture.ops else _where_gradients_part(experiments, witness, capture)
    if capture.ops:
        capture = structs.replace(capture, name=f"{capture.name}, at {capture.ops[0]}")
    proof = "fails even when the captured graph runs eagerly; passes with only this off"
    return Cause((capture,), Stage.COMPILED_AUTOGRAD, witness, (plan.without([CAPTURE]),), proof=proof)


def guilty_compiling(experiments: Experiments, run: FailingRun) -> Cause:
    control = run.plan.without([COMPILE_CAPTURED])
    return Cause((_decision(run, COMPILE_CAPTURED),), Stage.COMPILED_AUTOGRAD, run, (control,))


def _decision(run: FailingRun, id: str) -> Decision:
    return next(found for found in run.decisions(Kind.COMPILED_AUTOGRAD) if found.id == id)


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
    return any(abs(a - b) > SINGLE.without_reference * scale for a, b in pairs)
