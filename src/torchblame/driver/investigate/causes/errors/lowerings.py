"""Did a lowering raise that ATen cannot stand in for, as with sizes that depend on data?"""

from dataclasses import replace

from msgspec import structs

from torchblame.driver.investigate.causes.errors.limits import cured_by
from torchblame.driver.investigate.causes.layers import search_layer
from torchblame.driver.investigate.causes.locate import guilty_ops
from torchblame.driver.investigate.experiments import Experiments
from torchblame.driver.investigate.explanation import Cause
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.driver.search.answer import Answer
from torchblame.model.decisions.kinds import Kind

_REWRITES = (Kind.PASS, Kind.PATTERN)


def raising_lowering(experiments: Experiments, run: FailingRun) -> Cause | None:
    """Blames the lowering in which the error arose, if the graph does not compile without lowerings either.

    The usual search cannot convict it then. The cure is to keep the op that it came from out of the graph.
    """
    last = [each for each in run.decisions(Kind.LOWERING) if each.id == run.outcome.last_decision]
    if not last or last[0].ops[:1] != (run.failure.op,):
        return None
    lowering = last[0]
    experiments.progress.question("Can ATen take the place of the lowering that raised?")
    if experiments.answer(run, run.plan.only([Kind.LOWERING])) is Answer.PASSES:
        return None
    if alone := cured_by(experiments, run, last):
        return replace(alone, proof="fails as it is; passes with only this off")
    plain = run.plan.only(_REWRITES)
    if (answer := experiments.answer(run, plain)) is Answer.PASSES:
        return search_layer(experiments, run, _REWRITES)[0]
    if answer is Answer.FAILS and experiments.answer(run, plain.only([Kind.LOWERING])) is Answer.PASSES:
        return None  # A second fault lies in a rewrite, and the usual search gets past it.
    hints = (lowering.source, *(size.source for size in run.failure.data_dependent))
    lines = {(source.file, source.line) for each in hints for source in each[:1]}
    nearby = [op for op in run.decisions(Kind.OP) if any((each.file, each.line) in lines for each in op.source[:1])]
    # The last op on a line uses what the others make. A node that a pass has added may bear another op's line.
    if (cause := cured_by(experiments, run, nearby[::-1]) or guilty_ops(experiments, run)) is None:
        return None
    proven = cause.decisions[0].source
    source = lowering.source if set(lowering.source[:1]) & set(proven) else proven
    return replace(cause, raised_in=structs.replace(lowering, source=source))
