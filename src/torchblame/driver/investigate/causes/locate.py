"""Which ops of the user's graph must be compiled for the failure to show?

This is the general way to a source line. It explains a failure that no finer decision does, and it gives a line
to a decision that has none of its own, such as a setting.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from msgspec import structs

from torchblame.driver.investigate.causes.dynamo import with_statement
from torchblame.driver.investigate.causes.hints import about_main_op
from torchblame.driver.investigate.causes.inside.bodies import guilty_body_op
from torchblame.driver.investigate.causes.ladder import stage_of
from torchblame.driver.investigate.experiments import Experiments
from torchblame.driver.investigate.explanation import Cause
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.driver.search.answer import Answer
from torchblame.driver.search.minimise import isolate, shortest_run
from torchblame.model.decisions.decision import Decision
from torchblame.model.decisions.kinds import Kind, Lines
from torchblame.model.decisions.plan import Rung
from torchblame.model.source import Source, distinct, owner


def guilty_ops(experiments: Experiments, run: FailingRun) -> Cause | None:
    """Finds the cause as a span of ops, named after its last: with that one eager, the failure is gone."""
    found = _shortest_run(experiments, run, run.failure.source) if run.decisions(Kind.OP) else None
    if found is None:
        return None
    span, witness = found
    control = run.plan.only([Kind.OP], [op.id for op in span[:-1]])
    if experiments.answer(witness, control) is not Answer.PASSES:
        return None
    ordered = _ends_first(span)
    detail = f"needs to be compiled together with the {len(span) - 1} before it" if len(span) > 1 else ""
    last = structs.replace(span[-1], ops=_ops(ordered), source=_lines(ordered), detail=detail)
    return Cause((last,), stage_of(run), witness, (control,))


def with_lines(experiments: Experiments, cause: Cause) -> Cause:
    """Narrows a decision that spans many lines, or has none, to the lines that matter."""
    first, row = cause.decisions[0], cause.kind.row
    if cause.witness.plan.rung is Rung.DYNAMO:
        return with_statement(experiments, cause) if row.located_by_statement else cause
    if row.lines is Lines.DEFINED_ELSEWHERE or (row.lines is Lines.NARROWED and _line_count(first) != 1):
        return _narrowed_by_ops(experiments, cause)
    if row.lines is Lines.OF_LOOP and _line_count(first) > 1:
        return _narrowed_by_lowerings(experiments, cause)
    return cause


def _narrowed_by_ops(experiments: Experiments, cause: Cause) -> Cause:
    found = _shortest_run(experiments, cause.witness, cause.decisions[0].source[:1])
    if found is None:
        return cause
    span, witness = found
    if len(span) == len(cause.witness.decisions(Kind.OP)) > 2:
        return cause  # Any split cures it, which says nothing about where it is.
    # Splitting the graph may have brought out another bug with the same symptom.
    control = cause.control.only([Kind.OP], [op.id for op in span])
    if experiments.answer(witness, control) is not Answer.PASSES:
        return cause
    inner = guilty_body_op(experiments, witness)
    if inner and experiments.answer(inner.witness, control.only([Kind.BODY_OP], inner.ids)) is Answer.PASSES:
        span, witness = [*span, *inner.decisions], inner.witness
    again = {decision.id: decision for decision in witness.outcome.decisions}
    ordered = _ends_first(span)

    def narrowed(decision: Decision) -> Decision:
        own = again.get(decision.id, decision)
        if decision.kind.row.lines is Lines.DEFINED_ELSEWHERE:
            return structs.replace(decision, ops=_ops(ordered), source=distinct([*_lines(ordered), *own.source]))
        touched = [source for source in own.source if source in _lines(span)]
        return structs.replace(
            decision,
            ops=tuple(dict.fromkeys([*own.ops[:3], *_ops(ordered)])),
            source=distinct([*touched[:1], *_lines(ordered[:2]), *touched, *_lines(ordered)]),
            graph=decision.graph or span[-1].graph,
        )

    return replace(cause, decisions=tuple(map(narrowed, cause.decisions)))


def _narrowed_by_lowerings(experiments: Experiments, cause: Cause) -> Cause:
    """Finds those of the ops inlined into a loop that it needs in order to go wrong."""
    loop, run = cause.decisions[0], cause.witness
    lowerings = {decision.id: decision for decision in run.decisions(Kind.LOWERING)}
    # A loop is named after what is in it, so its kind must stay open while that changes.
    base = run.plan.reopened([loop.kind])
    experiments.progress.question("Which op in that loop?")
    favourite = about_main_op(loop.ops, loop.source, lowerings.values())
    if favourite:
        alone = base.only([Kind.LOWERING], [favourite])
        experiments.run_ahead(alone, [base.only([Kind.LOWERING]), alone.only([loop.kind])])
    found = isolate(
        list(lowerings),
        experiments.asker(run, lambda ids: base.only([Kind.LOWERING], ids)),
        width=experiments.width,
        likely={id for id, lowering in lowerings.items() if lowering.ops[0] in loop.ops},
        favourite=favourite,
        narrowed=experiments.progress.suspects,
    )
    if found is None or not found.needed:
        return cause
    without_loop = base.only([Kind.LOWERING], [*found.needed, *found.supporting]).only([loop.kind])
    if experiments.answer(run, without_loop) is not Answer.PASSES:
        return cause
    needed = [lowerings[id] for id in found.needed]
    loop = structs.replace(loop, ops=_ops(needed), source=_lines(needed))
    return replace(cause, decisions=(loop, *cause.decisions[1:]))


def _shortest_run(
    experiments: Experiments, run: FailingRun, hints: Collection[Source]
) -> tuple[list[Decision], FailingRun] | None:
    ops = {decision.id: decision for decision in run.decisions(Kind.OP)}
    lines = {(source.file, source.line) for source in hints}
    experiments.progress.question("Which ops must be compiled for it to show?")
    span = shortest_run(
        list(ops),
        experiments.asker(run, lambda ids: run.plan.only([Kind.OP], ids)),
        width=experiments.width,
        likely={id for id, op in ops.items() if any((s.file, s.line) in lines for s in op.source[:1])},
        narrowed=experiments.progress.suspects,
    )
    return ([ops[id] for id in span], experiments.failing_run(run.plan.only([Kind.OP], span))) if span else None


def _ends_first(span: Sequence[Decision]) -> list[Decision]:
    return [span[-1], *span[:-1][:1], *reversed(span[1:-1])]


def _ops(decisions: Sequence[Decision]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(op for decision in decisions for op in decision.ops))


def _lines(decisions: Sequence[Decision]) -> tuple[Source, ...]:
    return distinct(source for decision in decisions for source in decision.source)


def _line_count(decision: Decision) -> int:
    """Counts its places. An op in a library has two lines, the library's and the user's, and those are one."""
    return max(Counter(owner(source.file) for source in decision.source).values(), default=0)
