"""The data that the page's scripts work from."""

import base64
import gzip
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from torchblame.model.diagnosis import Culprit
from torchblame.model.source import Source
from torchblame.model.trace import FxGraph, Graph, Kernel, Part, Trace
from torchblame.report.html.focus import focus_on
from torchblame.report.html.listings import Tokens, listings_of, tokenised
from torchblame.report.pictures.folding import picture_of

MOST_COLOURED = 200_000
"""Characters of kernel code. Colouring is slow, so kernels beyond these are shown plain."""


def packed(trace: Trace, culprits: Sequence[Culprit]) -> str:
    """Compressed and in base64, which keeps the page small and leaves nothing in it that HTML could misread."""
    code = _Code()
    blamed = [source for culprit in culprits for source in culprit.source]
    data = {
        "graphs": [_graph(graph, code) for graph in trace.graphs],
        "code": code.listings,
        "files": listings_of(_sources(trace), context=2),
        "blamed": blamed[:1],
        "focus": focus_on(culprits, trace),
    }
    return base64.b64encode(gzip.compress(msgspec.json.encode(data), compresslevel=6, mtime=0)).decode()


class _Code:
    """Holds the code of each kernel once, however often it is launched."""

    def __init__(self) -> None:
        self.listings: list[list[Tokens]] = []
        self._numbers: dict[str, int] = {}
        self._coloured = 0

    def number(self, kernel: Kernel) -> int | None:
        if kernel.code and kernel.code not in self._numbers:
            self._numbers[kernel.code] = len(self.listings)
            self._coloured += len(kernel.code)
            language = "cpp" if kernel.language == "cpp" else "python"
            self.listings.append(tokenised(kernel.code, language if self._coloured <= MOST_COLOURED else "text"))
        return self._numbers.get(kernel.code)


def _graph(graph: Graph, code: _Code) -> dict[str, Any]:
    return asdict(graph) | {
        "dynamo": _bare(graph.dynamo),
        "failure": graph.failure and str(graph.failure),
        "parts": [_part(graph, part, code) for part in graph.parts],
    }


def _part(graph: Graph, part: Part, code: _Code) -> dict[str, Any]:
    schedules = {"pre_fusion": part.pre_fusion, "post_fusion": part.post_fusion}
    return {
        "name": part.name,
        "aot": _bare(part.aot),
        "post_grad": _bare(part.post_grad),
        "schedules": {
            stage: {"nodes": schedule.nodes, "picture": picture_of(graph, part, schedule)}
            for stage, schedule in schedules.items()
            if schedule
        },
        "kernels": [asdict(kernel) | {"code": code.number(kernel)} for kernel in part.kernels],
        "code": part.code,
    }


def _bare(fx: FxGraph | None) -> FxGraph | None:
    return fx and replace(fx, readable="")


def _sources(trace: Trace) -> Iterator[Source]:
    """Innermost lines first, which puts the files of the model before the script that calls it."""
    every = [
        fx
        for graph in trace.graphs
        for fx in (graph.dynamo, *(fx for part in graph.parts for fx in (part.aot, part.post_grad)))
        if fx
    ]
    yield from (place[0] for fx in every for place in fx.places)
    yield from (source for fx in every for place in fx.places for source in place[1:])
