"""The text files and pictures of a trace, under the names that TORCH_COMPILE_DEBUG has taught people."""

import re
import time
from collections.abc import Mapping

from torchblame.driver.report.pictures.dot import dot_of
from torchblame.driver.report.pictures.drawing import Drawing, drawing_of
from torchblame.driver.report.pictures.folding import picture_of
from torchblame.driver.report.pictures.svg import svg_of
from torchblame.model.results import GRAPHS
from torchblame.model.trace import Trace

PATIENCE = 60.0
"""The seconds after which no further SVG file is begun."""


def files_of(trace: Trace) -> tuple[dict[str, bytes], str | None]:
    """Returns the content of each file by its path in the output folder, and a note if pictures are missing."""
    texts: dict[str, str] = {}
    drawings: dict[str, Drawing] = {}
    for number, graph in enumerate(trace.graphs):
        folder = f"{GRAPHS}/{number}_{_safe(graph.function.partition(',')[0])}"
        if graph.dynamo:
            texts[f"{folder}/dynamo_graph.py"] = graph.dynamo.readable
        for part in graph.parts:
            inner = f"{folder}/{_safe(part.name)}"
            for name, fx in (("readable", part.aot), ("transformed", part.post_grad)):
                if fx and fx.readable:
                    texts[f"{inner}/fx_graph_{name}.py"] = fx.readable
            for stage, when, schedule in (("pre", "before", part.pre_fusion), ("post", "after", part.post_fusion)):
                if schedule:
                    stem, title = f"{inner}/ir_{stage}_fusion", f"{graph.function}: {part.name}, {when} fusion"
                    if schedule.readable:
                        texts[f"{stem}.txt"] = schedule.readable
                    drawings[stem] = drawing_of(picture_of(graph, part, schedule), title)
                    texts[f"{stem}.dot"] = dot_of(drawings[stem])
            if part.code:
                texts[f"{inner}/output_code.py"] = part.code
    svgs, problem = _svgs(drawings)
    note = problem and f"{len(drawings) - len(svgs)} of {len(drawings)} SVG files could not be drawn: {problem}"
    return {path: text.encode() for path, text in (texts | svgs).items()}, note


def _svgs(drawings: Mapping[str, Drawing]) -> tuple[dict[str, str], str | None]:
    """Returns the SVG files that could be drawn, by path, and why the others could not."""
    svgs: dict[str, str] = {}
    deadline, problem = time.monotonic() + PATIENCE, None
    for stem, drawing in drawings.items():
        if time.monotonic() >= deadline:
            return svgs, f"drawing took more than {PATIENCE:g} s"
        try:
            svgs[f"{stem}.svg"] = svg_of(drawing)
        except Exception as error:  # A fault in one picture must not cost the user the trace.
            problem = f"{type(error).__name__}: {error}"
    return svgs, problem


def _safe(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_~.-]+", "_", name.replace("/", "."))[:120].strip(".") or "graph"
