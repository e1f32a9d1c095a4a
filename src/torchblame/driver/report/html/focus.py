"""Finds a diagnosis's culprit in a trace."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from torchblame.model.decisions.decision import graph_in
from torchblame.model.decisions.kinds import Kind
from torchblame.model.diagnosis import Culprit, Role
from torchblame.model.source import Source
from torchblame.model.trace import FxGraph, Op, Pass, Trace, TracedGraph

MOST_PASSES = 4


class Focus(Struct, frozen=True):
    """Where the explorer opens: a graph, a part, the stage in which the culprit's ops were found, and those ops."""

    graph: int
    part: int | None
    stage: str
    ops: tuple[str, ...]


def focus_on(culprits: Sequence[Culprit], trace: Trace) -> Focus | None:
    """Returns where the first culprit that can be found lies, with the ops of the other causes in that graph."""
    causes = [culprit for culprit in culprits if culprit.role is Role.CAUSE]
    found = [focus for culprit in causes if (focus := _find(culprit, trace))]
    if not found:
        return None
    place = replace(found[0], ops=())
    ops = (name for focus in found if replace(focus, ops=()) == place for name in focus.ops)
    return replace(place, ops=tuple(dict.fromkeys(ops)))


def _find(culprit: Culprit, trace: Trace) -> Focus | None:
    """Finds the stage that has most of the culprit's ops on its lines, or else one that has its lines.

    Among equals the latest wins. So what a pattern or a decomposition took away is shown where it was still there.
    """
    for by_op in (True, False):
        found: list[tuple[int, Focus]] = []
        for number, graph in _graphs(culprit, trace):
            parts = sorted(enumerate(graph.parts), key=lambda p: not p[1].name.startswith(culprit.direction or ""))
            stages = [(i, name, getattr(part, name)) for i, part in parts for name in ("post_grad", "aot")]
            first = parts[0][0] if parts else None
            for part, stage, fx in (*stages, (first, "joint", graph.joint), (first, "dynamo", graph.dynamo)):
                if fx and (ops := _guilty(culprit, fx, _alive(fx), by_op=by_op)):
                    targets = {op.target for op in fx.ops if op.name in ops}
                    is_rewrite = by_op and culprit.kind in (Kind.PATTERN, Kind.PASS)
                    found.append((len(targets) if is_rewrite else 1, Focus(number, part, stage, ops)))
        if found:
            return max(found, key=lambda each: each[0])[1]
    return None


def _alive(fx: FxGraph) -> list[Op]:
    """Leaves out the ops that read nothing and that nothing reads, as a pass may leave them behind."""
    read = {name for op in fx.ops for name in op.inputs}
    return [op for op in fx.ops if op.inputs or op.name in read or not read]


def guilty_passes(culprits: Sequence[Culprit], trace: Trace) -> list[tuple[int, int]]:
    """Returns the graph and the index of each run of a pass that is a culprit, or in which a guilty pattern matched."""
    found = (
        (number, index)
        for culprit in culprits
        for number, graph in _graphs(culprit, trace)
        for index, run in enumerate(graph.passes)
        if _is_run_of(culprit, run)
    )
    return list(dict.fromkeys(found))[:MOST_PASSES]


def _is_run_of(culprit: Culprit, run: Pass) -> bool:
    if run.part and culprit.direction in ("forward", "backward") and not run.part.startswith(culprit.direction):
        return False
    if culprit.kind is Kind.PASS:
        in_phase = culprit.detail.startswith(run.phase) or not culprit.detail
        return run.name == culprit.name and in_phase and bool(run.touched or not run.finished)
    touched = [op for op in run.before.ops if op.name in run.touched]
    is_match = culprit.kind is Kind.PATTERN and "pattern" in run.name
    return is_match and bool(_guilty(culprit, run.before, touched, by_op=True))


def _graphs(culprit: Culprit, trace: Trace) -> list[tuple[int, TracedGraph]]:
    """Returns the culprit's graph, or all of them if it names none."""
    kept = [(number, graph) for number, graph in enumerate(trace.graphs) if not graph.discarded]
    return [(number, graph) for number, graph in kept if graph.id == graph_in(culprit.id)] or kept


def _guilty(culprit: Culprit, fx: FxGraph, ops: Sequence[Op], *, by_op: bool) -> tuple[str, ...]:
    """Returns the names of the ops on the culprit's lines. With `by_op` they must also be among the culprit's ops.

    Without it only the innermost line counts, since the user's line that calls a library leads to every other op too.
    """
    lines = culprit.source if by_op else culprit.source[:1]
    for depth in (slice(1), slice(None)):
        if found := tuple(
            op.name
            for op in ops
            if (not by_op or op.target in culprit.ops)
            and any(_same(theirs, ours) for theirs in lines for ours in fx.sources(op)[depth])
        ):
            return found
    return ()


def _same(blamed: Source, seen: Source) -> bool:
    is_same_module = blamed.module is None or seen.module is None or blamed.module == seen.module
    return (blamed.file, blamed.line) == (seen.file, seen.line) and is_same_module
