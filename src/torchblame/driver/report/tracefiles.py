"""The text files and pictures of a trace, under the names that TORCH_COMPILE_DEBUG has taught people."""

import re
from collections.abc import Iterator

from torchblame.driver.report.pictures.dot import dot_of
from torchblame.driver.report.pictures.folding import picture_of
from torchblame.driver.report.pictures.svg import svgs_of
from torchblame.model.results import GRAPHS
from torchblame.model.trace import Part, Trace, TracedGraph


def files_of(trace: Trace) -> tuple[dict[str, bytes], str | None]:
    """The content of each file by its path in the output folder, and a note if pictures are missing."""
    texts: dict[str, str] = {}
    for number, graph in enumerate(trace.graphs):
        folder = f"{GRAPHS}/{number}_{_safe(graph.function.partition(',')[0])}"
        if graph.dynamo:
            texts[f"{folder}/dynamo_graph.py"] = graph.dynamo.readable
        for part in graph.parts:
            texts |= {f"{folder}/{_safe(part.name)}/{name}": text for name, text in _texts(graph, part) if text}
    dots = [path for path in texts if path.endswith(".dot")]
    svgs, problem = svgs_of([texts[path] for path in dots])
    files = {path: text.encode() for path, text in texts.items()}
    files |= {f"{path.removesuffix('.dot')}.svg": svg for path, svg in zip(dots, svgs, strict=False)}
    return files, problem and f"{len(dots) - len(svgs)} of {len(dots)} SVG files could not be drawn: {problem}"


def _texts(graph: TracedGraph, part: Part) -> Iterator[tuple[str, str]]:
    for name, fx in (("fx_graph_readable.py", part.aot), ("fx_graph_transformed.py", part.post_grad)):
        if fx:
            yield name, fx.readable
    for stage, schedule in (("pre_fusion", part.pre_fusion), ("post_fusion", part.post_fusion)):
        if schedule:
            title = f"{graph.function}: {part.name}, {'before' if stage == 'pre_fusion' else 'after'} fusion"
            yield f"ir_{stage}.txt", schedule.readable
            yield f"ir_{stage}.dot", dot_of(picture_of(graph, part, schedule), title)
    yield "output_code.py", part.code


def _safe(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_~.-]+", "_", name.replace("/", "."))[:120].strip(".") or "graph"
