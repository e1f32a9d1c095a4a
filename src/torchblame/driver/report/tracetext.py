"""What a trace holds, in a few lines for the terminal."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from rich.text import Text

from torchblame.driver.report.text import LONGEST_FAILURE, LabelledRow, counted, file_and_line, labelled, short
from torchblame.model.results import GRAPHS, REPORT, TRACE
from torchblame.model.trace import Interruption, Trace, TracedGraph

MOST_LISTED = 8


def trace_summary(trace: Trace) -> str:
    graphs = [graph for graph in trace.graphs if not graph.discarded]
    launches = sum(len(part.kernels) for graph in graphs for part in graph.parts)
    counts = [counted(len(graphs), "graph"), counted(launches, "kernel call")]
    counts += [counted(len(trace.breaks), "graph break"), counted(len(trace.recompiles), "recompile")]
    return ", ".join(counts)


def trace_text(trace: Trace, out: Path) -> Text:
    text = Text().append("traced", "bold green" if trace.graphs and not trace.failure else "bold yellow")
    text.append(f": {trace_summary(trace)}\n", "bold")
    return text.append(labelled(_rows(trace, out)))


def tallied(interruptions: Iterable[Interruption]) -> list[tuple[Interruption, int]]:
    """Returns the first of each group of like ones, and its count. A break recurs in every frame above its own."""
    alike: dict[object, list[Interruption]] = {}
    for found in interruptions:
        alike.setdefault((found.source[:1] or found.function, found.headline), []).append(found)
    return [(each[0], len(each)) for each in alike.values()]


def _rows(trace: Trace, out: Path) -> Iterator[LabelledRow]:
    for label, lines in (
        ("graph", [_graph(graph) for graph in trace.graphs if not graph.discarded]),
        ("break", [_interruption(*each) for each in tallied(trace.breaks)]),
        ("recompile", [_interruption(*each) for each in tallied(trace.recompiles)]),
    ):
        yield from ((label, line) for line in lines[:MOST_LISTED])
        if len(lines) > MOST_LISTED:
            yield label, f"and {len(lines) - MOST_LISTED} more"
    if trace.failure:
        yield "failure", str(trace.failure)[:LONGEST_FAILURE]
    yield from (("note", note) for note in trace.notes)
    yield "report", short(out / REPORT)
    yield "details", short(out / TRACE) + (f", {short(out / GRAPHS)}/" if trace.graphs else "")


def _graph(graph: TracedGraph) -> str:
    where = f" ({file_and_line(graph.source[0])})" if graph.source else ""
    done = [f"{part.name}, {counted(len(part.kernels), 'kernel call')}" for part in graph.parts if part.code]
    ending = [f"stopped by {graph.failure.what}"] if graph.failure else []
    return f"{graph.function}{where}: {'; '.join([*done, *ending]) or f'backend {graph.backend}, no generated code'}"


def _interruption(found: Interruption, count: int) -> str:
    where = file_and_line(found.source[0]) if found.source else found.function
    return f"{where}   {found.headline[:LONGEST_FAILURE]}" + (f" ({count} times)" if count > 1 else "")
