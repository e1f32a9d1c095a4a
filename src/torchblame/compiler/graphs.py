"""Each graph that Dynamo hands over: gives it a name, and sends it to the backend that the plan asks for.

Off, for a graph or a custom backend: the graph runs eagerly.
"""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

import torch

from torchblame.compiler import ops, settings
from torchblame.compiler.origins import Graph, op_name, ops_of
from torchblame.compiler.patching import resolve, wrapped
from torchblame.compiler.rungs import Backend, backend_for
from torchblame.compiler.switchboard import Switchboard
from torchblame.model.decision import Decision, Kind, decision_id
from torchblame.model.events import GraphSeen
from torchblame.model.plan import Rung
from torchblame.model.source import Owner, live_frames, owner, pick_sources

INDUCTOR = "inductor"


@contextmanager
def hook(board: Switchboard) -> Iterator[None]:
    def call_user_compiler(original: Callable[..., Any], output: Any, gm: Any, *args: Any, **kwargs: Any) -> Any:
        if output.export or for_torch_itself():
            with board.within(None):
                return original(output, gm, *args, **kwargs)
        holder, attribute = _backend_slot(output)
        theirs = getattr(holder, attribute)
        graph = _identify(board, output.root_tx.f_code, gm)
        setattr(holder, attribute, _Planned(board, graph, output.root_tx.f_code, theirs))
        try:
            with board.within(graph):
                return original(output, gm, *args, **kwargs)
        finally:
            setattr(holder, attribute, theirs)

    with wrapped(
        "torch._dynamo.output_graph:OutputGraph._call_user_compiler", call_user_compiler, takes=("self", "gm")
    ):
        yield


def for_torch_itself() -> bool:
    """torch.cond and flex_attention trace their arguments with Dynamo, in an eager program too."""
    utils = resolve("torch._higher_order_ops.utils")
    return bool(getattr(utils, "_in_hop_compile", bool)())


def function_name(code: CodeType) -> str:
    name = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
    if resumed := re.search(r"(?:torch_dynamo_resume_in_)+(.+?)(?:_at_\d+)*_at_(\d+)$", name):
        return f"{resumed[1]}, resumed at line {resumed[2]}"
    return str(name)


def code_id(code: CodeType) -> str:
    return f"{code.co_name}@{os.path.basename(code.co_filename)}:{code.co_firstlineno}"


class _Planned:
    """Stands in for the script's backend while one graph is compiled."""

    def __init__(self, board: Switchboard, graph: Graph, code: CodeType, theirs: Backend) -> None:
        self.board, self.graph, self.code, self.theirs = board, graph, code, theirs
        self.__name__ = getattr(theirs, "__name__", "backend")

    def __call__(self, gm: Any, example_inputs: list[Any], **kwargs: Any) -> Any:
        board, graph, rung = self.board, self.graph, self.board.plan.rung
        name, options, function = _describe(self.theirs)
        devices = tuple(sorted({x.device.type for x in example_inputs if isinstance(x, torch.Tensor)}))
        board.emit(GraphSeen(name, devices))
        defined = pick_sources([(self.code.co_filename, self.code.co_firstlineno), *graph.call_stack])
        whole = Decision(Kind.GRAPH, board.id(Kind.GRAPH), graph.name, ops_of(gm.graph.nodes), defined, graph.name)
        if not board.decide(whole):
            return gm.forward
        if name != INDUCTOR and rung is Rung.FULL and not board.decide(_custom_backend(name, function)):
            return gm.forward
        settings.offer(board, options, devices)
        backend = backend_for(rung, options) if rung is not Rung.FULL else lambda *args: self.theirs(*args, **kwargs)
        return ops.compile_allowed(board, gm, example_inputs, backend)


def _backend_slot(output: Any) -> tuple[Any, str]:
    """Where the script's backend is kept. Under DDP that is inside the object that splits the graph."""
    splitter = getattr(_innermost(output.compiler_fn), "__self__", None)
    return (splitter, "backend_compile_fn") if hasattr(splitter, "backend_compile_fn") else (output, "compiler_fn")


def _innermost(backend: Any) -> Any:
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return backend


def _describe(backend: Any) -> tuple[str, dict[str, Any], Any]:
    """The backend's name, its Inductor options, and the function behind it."""
    backend = _innermost(backend)
    if isinstance(backend, torch._TorchCompileInductorWrapper):
        return INDUCTOR, backend.config, None
    function = getattr(backend, "compiler_fn", backend)
    if function is resolve("torch._dynamo.backends.inductor:inductor"):
        return INDUCTOR, {}, None
    name = getattr(backend, "compiler_name", None) or getattr(function, "__name__", "")
    if not name.isidentifier() or name == INDUCTOR:
        name = type(getattr(function, "func", function)).__name__ + " object"
    return name, {}, function


def _custom_backend(name: str, function: Any) -> Decision:
    code = getattr(getattr(function, "func", function), "__code__", None)
    defined = pick_sources([(code.co_filename, code.co_firstlineno)]) if code else ()
    return Decision(Kind.BACKEND, decision_id(Kind.BACKEND, name), name, source=defined)


def _identify(board: Switchboard, code: CodeType, gm: Any) -> Graph:
    """Names a graph by its function and its content. Dynamo's compile id moves whenever a graph break does."""
    content = " ".join(op_name(node) if node.op.startswith("call") else node.op for node in gm.graph.nodes)
    digest = hashlib.sha256(content.encode()).hexdigest()[:6]
    stack = tuple(frame for frame in live_frames() if owner(frame[0]) in (Owner.USER, Owner.LIBRARY))
    graph = Graph(board.numbered(f"{code_id(code)}#{digest}"), function_name(code), stack)
    graph.op_sources = {node.name: graph.sources(node.meta) for node in gm.graph.nodes if node.op.startswith("call")}
    return graph
