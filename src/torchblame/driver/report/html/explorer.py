"""The data that the page's scripts work from."""

import base64
import gzip
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from torchblame.driver.report.html.focus import focus_on
from torchblame.driver.report.html.listings import listings_of
from torchblame.driver.report.pictures.folding import picture_of
from torchblame.model.diagnosis import Culprit
from torchblame.model.source import Source
from torchblame.model.trace import FxGraph, Part, Trace, TracedGraph


def packed(trace: Trace, culprits: Sequence[Culprit]) -> str:
    """Returns the data as gzipped JSON in base64, which is small and holds nothing that HTML could misread."""
    code: dict[str, int] = {}  # That of each kernel is held once, however often it is launched.
    blamed = [source for culprit in culprits for source in culprit.source]
    data = {
        "graphs": [_graph(graph, code) for graph in trace.graphs],
        "code": list(code),
        "files": listings_of(sources_in(trace), context=2),
        "blamed": blamed[:1],
        "focus": focus_on(culprits, trace),
    }
    return base64.b64encode(gzip.compress(msgspec.json.encode(data), compresslevel=6, mtime=0)).decode()


def _graph(graph: TracedGraph, code: dict[str, int]) -> dict[str, Any]:
    return asdict(graph) | {
        "dynamo": _bare(graph.dynamo),
        "failure": graph.failure and str(graph.failure),
        "parts": [_part(graph, part, code) for part in graph.parts],
    }


def _part(graph: TracedGraph, part: Part, code: dict[str, int]) -> dict[str, Any]:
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
        "kernels": [asdict(kernel) | {"code": code.setdefault(kernel.code, len(code))} for kernel in part.kernels],
        "code": part.code,
    }


def _bare(fx: FxGraph | None) -> FxGraph | None:
    return fx and replace(fx, readable="")


def sources_in(trace: Trace) -> Iterator[Source]:
    """Yields the source lines of all ops, innermost first, so that the model's files come before the script."""
    every = [
        fx
        for graph in trace.graphs
        for fx in (graph.dynamo, *(fx for part in graph.parts for fx in (part.aot, part.post_grad)))
        if fx
    ]
    yield from (place[0] for fx in every for place in fx.places)
    yield from (source for fx in every for place in fx.places for source in place[1:])
