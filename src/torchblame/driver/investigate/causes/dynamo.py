"""Which function, and which statement in it, must Dynamo leave alone?"""

from dataclasses import replace

from msgspec import structs

from torchblame.driver.investigate.causes.layers import search_layer
from torchblame.driver.investigate.experiments import Experiments, FailingRun
from torchblame.driver.investigate.findings import Cause, Scope
from torchblame.driver.search.answer import Answer
from torchblame.driver.search.boundary import first_true
from torchblame.model.decisions.decision import Decision, Kind, Stage
from torchblame.model.source import distinct


def stale_graph(experiments: Experiments, scene: FailingRun, scope: Scope) -> Cause | None:
    """The functions whose compiled code is reused when it should not be."""
    if not scope.includes(Kind.GUARDS) or not scene.decisions(Kind.GUARDS) or scene.failure.compiling:
        return None
    experiments.progress.question("Does tracing anew at every call cure it?")
    is_cured = experiments.answer(scene, scene.plan.only([Kind.GUARDS])) is Answer.PASSES
    return search_layer(experiments, scene, (Kind.GUARDS,))[0] if is_cured else None


def guilty_functions(experiments: Experiments, scene: FailingRun) -> Cause | None:
    """The functions that fail with no others traced. Several fail together when one must be inlined into another."""
    if not scene.decisions(Kind.FUNCTION):
        return None
    cause, _ = search_layer(experiments, scene, (Kind.FUNCTION,))
    return cause and replace(cause, stage=Stage.DYNAMO)


def guilty_statement(experiments: Experiments, scene: FailingRun) -> Cause | None:
    """The first statement that cannot be traced: the failure is gone if Dynamo stops just before it."""
    statements = scene.decisions(Kind.STATEMENT)
    if not statements:
        return None
    experiments.progress.question("Which statement?")
    ids = [statement.id for statement in statements]
    plans = [scene.plan.only([Kind.STATEMENT], ids[:count]) for count in range(len(ids) + 1)]
    count = first_true(
        lambda counts: [answer is Answer.FAILS for answer in experiments.answers(scene, [plans[n] for n in counts])],
        0,
        len(ids),
        width=experiments.width,
        # An error in tracing ends the list at the statement that raised it.
        guesses=[len(ids) - 1] if scene.failure.compiling else [],
        narrowed=experiments.progress.suspects,
    )
    if experiments.answers(scene, [plans[count], plans[count - 1]]) != [Answer.FAILS, Answer.PASSES]:
        return None
    guilty, is_last = _sharpened(statements[count - 1], scene), scene.failure.compiling and count == len(ids)
    return Cause((guilty,), Stage.DYNAMO, experiments.scene(plans[count]), (plans[count - 1],), is_foretold=is_last)


def with_callees(statement: Cause, scene: FailingRun) -> Cause:
    """Also leaves alone the functions that the error passed through.

    Once the statement runs eagerly, Dynamo would take each of them as a frame of its own, and raise again.
    """
    functions = [each for each in scene.decisions(Kind.FUNCTION)[1:] if each.source]
    callees = {}
    for file, line in scene.failure.traced_calls:
        above = (each for each in functions if each.source[0].file == file and each.source[0].line <= line)
        if function := max(above, key=lambda each: each.source[0].line, default=None):
            callees[function.id] = function
    return replace(statement, conditions=tuple(reversed(callees.values())), also_off=tuple(callees))


def in_tracing(experiments: Experiments, scene: FailingRun) -> list[Cause]:
    """The statement, if one can be shown, and then the functions."""
    functions = guilty_functions(experiments, scene)
    statement = guilty_statement(experiments, functions.witness if functions else scene)
    if statement and functions and len(functions.decisions) > 1:
        statement = replace(statement, conditions=functions.decisions[:-1])
    return [cause for cause in (statement, functions) if cause]


def with_statement(experiments: Experiments, cause: Cause) -> Cause:
    """Gives a shape, a guard or a setting the line and the ops at which it matters."""
    found = in_tracing(experiments, cause.witness)
    if not found:
        return cause
    where, first = found[0].decisions[0], cause.decisions[0]
    source = distinct([*where.source, *(first.source if first.kind is Kind.SHAPE else ())])
    return replace(cause, decisions=(structs.replace(first, ops=where.ops, source=source), *cause.decisions[1:]))


def _sharpened(statement: Decision, scene: FailingRun) -> Decision:
    """An error from tracing knows its own line, which may be inside a loop or a call that the statement holds."""
    if not scene.failure.compiling or scene.outcome.of(Kind.STATEMENT)[-1].id != statement.id:
        return statement
    return structs.replace(
        statement, ops=statement.ops[:1], source=distinct([*scene.failure.traced_source, *statement.source])
    )
