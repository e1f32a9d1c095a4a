"""Does it need compiled autograd? If so, is the fault in capturing the backward, or in compiling what was captured?"""

from dataclasses import replace

from msgspec import structs

from torchblame.driver.investigate.causes.inside.backward import located
from torchblame.driver.investigate.causes.ladder import require_stage
from torchblame.driver.investigate.causes.shapes import guilty_shapes
from torchblame.driver.investigate.experiments import Experiments
from torchblame.driver.investigate.explanation import Cause
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.driver.search.answer import Answer
from torchblame.model.decisions.decision import CAPTURE, CAPTURED_BACKWARD, COMPILE_CAPTURED, Decision
from torchblame.model.decisions.kinds import Kind, Stage
from torchblame.model.decisions.plan import Watch


def needing_compiled_autograd(experiments: Experiments, top: FailingRun) -> FailingRun | None:
    """Returns, if the failure needs it, the same run with each autograd node knowing the line of its forward."""
    if not top.decisions(Kind.COMPILED_AUTOGRAD):
        return None
    experiments.progress.question("Does it need compiled autograd?")
    traced = top.plan.watching(Watch.FORWARD_LINES)
    uncaptured = top.plan.without([CAPTURE])
    without, with_lines = experiments.run([uncaptured, traced])
    fault = top.outcome.tally and top.outcome.tally.fault
    # Without compiled autograd there is no such call, so its absence is no gap in the comparison.
    is_gone = fault and fault.function == CAPTURED_BACKWARD and without.passed
    if not (is_gone or top.judge(uncaptured, without) is Answer.PASSES):
        return None
    experiments.learn("It fails only with compiled autograd.")
    return experiments.failing_run(traced) if top.judge(traced, with_lines) is Answer.FAILS else top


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
    capture = located(experiments, witness, capture)
    if capture.ops:
        capture = structs.replace(capture, name=f"{capture.name}, at {capture.ops[0]}")
    proof = "fails even when the captured graph runs eagerly; passes with only this off"
    return Cause((capture,), Stage.COMPILED_AUTOGRAD, witness, (plan.without([CAPTURE]),), proof=proof)


def guilty_compiling(experiments: Experiments, run: FailingRun) -> Cause:
    control = run.plan.without([COMPILE_CAPTURED])
    return Cause((_decision(run, COMPILE_CAPTURED),), Stage.COMPILED_AUTOGRAD, run, (control,))


def _decision(run: FailingRun, id: str) -> Decision:
    return next(found for found in run.decisions(Kind.COMPILED_AUTOGRAD) if found.id == id)
