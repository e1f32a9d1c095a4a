"""Compiling a graph that is given dual tensors. Off: the graph runs eagerly.

It is reported only once a call has been given tangents and has returned none.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from torchblame.model.decisions.kinds import Kind
from torchblame.model.limits import FORWARD_AD
from torchblame.model.source import distinct, pick_sources
from torchblame.target.decisions.switchboard import Backend, Switchboard
from torchblame.target.origins import Graph, ops_of


def watching(board: Switchboard, graph: Graph, backend: Backend) -> Backend:
    def compile_graph(gm: Any, example_inputs: list[Any]) -> Any:
        if forward_ad._current_level < 0:
            return backend(gm, example_inputs)
        source = distinct([*pick_sources(graph.call_stack), *graph.definition])
        decision = FORWARD_AD.decision(graph.function_id, ops=ops_of(gm.graph.nodes), source=source, graph=graph.name)
        if not board.allows(Kind.LIMIT, [decision.id]):
            return gm.forward
        compiled = backend(gm, example_inputs)

        def run(*args: Any) -> Any:
            is_given = _has_tangent(args)
            results = compiled(*args)
            if is_given and not _has_tangent(results):
                board.meet(decision)
            return results

        return run

    return compile_graph


def _has_tangent(values: Iterable[Any]) -> bool:
    tensors = (each for each in tree_leaves(values) if isinstance(each, torch.Tensor))
    return any(forward_ad.unpack_dual(each).tangent is not None for each in tensors)
