"""Which function, and which statement in it, must Dynamo leave alone?"""

from dataclasses import replace

from msgspec import structs

from torchblame.driver.investigate.causes.layers import search_layer
from torchblame.driver.investigate.causes.settings import guilty_settings
from torchblame.driver.investigate.causes.shapes import guilty_shapes
from torchblame.driver.investigate.experiments import Experiments
from torchblame.driver.investigate.explanation import Cause
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.driver.search.answer import Answer
from torchblame.driver.search.boundary import first_true
from torchblame.model.decisions.decision import Decision
from torchblame.model.decisions.kinds import Kind, Lines, Stage
from torchblame.model.source import distinct


def guilty_shape(experiments: Experiments, run: FailingRun) -> Cause | None:
    if (cause := guilty_shapes(experiments, run)) is None:
        return None
    is_trigger = cause.kind is Kind.SHAPE and stale_graph(experiments, run)
    return replace(cause, stage=Stage.DYNAMO, gives_way_to=Kind.GUARDS if is_trigger else None)


def guilty_setting(experiments: Experiments, run: FailingRun) -> Cause | None:
    stale, cause = stale_graph(experiments, run), guilty_settings(experiments, run)
    return cause and cause.needing(stale.decisions if stale else ())


def stale_graph(experiments: Experiments, run: FailingRun) -> Cause | None:
    """Finds the functions whose compiled code is reused when it should not be."""
    if not experiments.scope.includes(Kind.GUARDS) or not run.decisions(Kind.GUARDS) or run.failure.compiling:
        return None
    experiments.progress.question("Does tracing anew at every call cure it?")
    is_cured = experiments.answer(run, run.plan.only([Kind.GUARDS])) is Answer.PASSES
    cause = search_layer(experiments, run, (Kind.GUARDS,))[0] if is_cured else None
    return cause and replace(cause, stage=Stage.DYNAMO)


def guilty_functions(experiments: Experiments, run: FailingRun) -> Cause | None:
    """Finds the functions that fail with no others traced. There are several if one must be inlined into another."""
    if not run.decisions(Kind.FUNCTION):
        return None
    cause, _ = search_layer(experiments, run, (Kind.FUNCTION,))
    return cause and replace(cause, stage=Stage.DYNAMO)


def _guilty_statement(experiments: Experiments, run: FailingRun) -> Cause | None:
    """Finds the first statement that cannot be traced: the failure is gone if Dynamo stops just before it."""
    statements = run.decisions(Kind.STATEMENT)
    if not statements:
        return None
    experiments.progress.question("Which statement?")
    ids = [statement.id for statement in statements]
    plans = [run.plan.only([Kind.STATEMENT], ids[:count]) for count in range(len(ids) + 1)]
    count = first_true(
        lambda counts: [answer is Answer.FAILS for answer in experiments.answers(run, [plans[n] for n in counts])],
        0,
        len(ids),
        width=experiments.width,
        # An error in tracing ends the list at the statement that raised it.
        guesses=[len(ids) - 1] if run.failure.compiling else [],
        narrowed=experiments.progress.suspects,
    )
    if experiments.answers(run, [plans[count], plans[count - 1]]) != [Answer.FAILS, Answer.PASSES]:
        return None
    guilty, is_last = _sharpened(statements[count - 1], run), run.failure.compiling and count == len(ids)
    witness = experiments.failing_run(plans[count])
    return Cause((guilty,), Stage.DYNAMO, witness, (plans[count - 1],), is_foretold=is_last)


def statement_in_held_frame(experiments: Experiments, run: FailingRun) -> Cause | None:
    """Finds the statement that cannot be traced, and also leaves alone the functions that the error passed through.

    Once the statement runs eagerly, Dynamo would take each of them as a frame of its own, and raise again.
    """
    if not experiments.only_traces or (statement := _guilty_statement(experiments, run)) is None:
        return None
    functions = [each for each in run.decisions(Kind.FUNCTION)[1:] if each.source]
    callees = {}
    for file, line in run.failure.traced_calls:
        above = (each for each in functions if each.source[0].file == file and each.source[0].line <= line)
        if function := max(above, key=lambda each: each.source[0].line, default=None):
            callees[function.id] = function
    return replace(statement, conditions=tuple(reversed(callees.values())), also_off=tuple(callees))


def statement_in_guilty_functions(experiments: Experiments, run: FailingRun) -> Cause | None:
    functions = guilty_functions(experiments, run)
    statement = _guilty_statement(experiments, functions.witness if functions else run)
    return statement and statement.needing(functions.decisions[:-1] if functions else ())


def with_statement(experiments: Experiments, cause: Cause) -> Cause:
    """Gives a shape, a guard or a setting the line and the ops at which it matters."""
    found = statement_in_guilty_functions(experiments, cause.witness) or guilty_functions(experiments, cause.witness)
    if not found:
        return cause
    where, first = found.decisions[0], cause.decisions[0]
    source = distinct([*where.source, *(first.source if first.kind.row.lines is Lines.DEFINED_ELSEWHERE else ())])
    return replace(cause, decisions=(structs.replace(first, ops=where.ops, source=source), *cause.decisions[1:]))


def _sharpened(statement: Decision, run: FailingRun) -> Decision:
    """Returns the statement with the line of the error, which may be inside a loop or a call that it holds."""
    if not run.failure.compiling or run.outcome.of(Kind.STATEMENT)[-1].id != statement.id:
        return statement
    source = distinct([*run.failure.traced_source, *statement.source])
    return structs.replace(statement, ops=statement.ops[:1], source=source)
