"""Keeps the lines of the ops in a body. torch loses them where it traces a body anew, as for scan and map.

It only adds a stack trace to new nodes, which the compiler carries along and decides nothing by.
"""

import linecache
import re
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from torchblame.target.decisions.dynamo.naming import is_generated
from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.origins import Graph
from torchblame.target.patching import Patch, wrapped

_ASSIGNED = re.compile(r"\s*(\w*)")


def hook(board: Switchboard) -> Patch:
    def create_node(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        node, graph = original(*args, **kwargs), board.graph
        if graph is not None and graph.inside and node.op == "call_function":
            trace = running_in_a_body(graph)
            # The autograd node of an op is made just before the op is traced.
            graph.traces.setdefault(torch.autograd._get_sequence_nr() - 1, trace)
            if trace:
                node.meta["stack_trace"] = trace
        return node

    return wrapped("torch.fx.proxy:TracerBase.create_node", create_node)


def running_in_a_body(graph: Graph) -> str | None:
    """Returns the stack trace of the op that is running or being differentiated, if that is in one of the bodies."""
    trace = next(_traces(graph, sys._getframe(1)), None) if graph.inside else None
    return trace if trace in graph.inside else None


def _traces(graph: Graph, frame: FrameType | None) -> Iterator[str | None]:
    """Yields the stack trace of what each graph or backward pass on the stack is at, from the inside out."""
    while frame is not None:
        code = frame.f_code
        if code is torch.fx.Interpreter.run_node.__code__:
            yield frame.f_locals["n"].meta.get("stack_trace")
        elif code.co_name == "_engine_run_backward" and (running := torch._C._current_autograd_node()):
            yield graph.traces.get(running._sequence_nr())
        elif is_generated(code) and isinstance(gm := frame.f_locals.get("self"), torch.fx.GraphModule):
            name = _ASSIGNED.findall(linecache.getline(code.co_filename, frame.f_lineno))[0]
            yield next((node.meta.get("stack_trace") for node in gm.graph.nodes if node.name == name), None)
        frame = frame.f_back
