"""Each graph that Dynamo hands over: gives it a name, and sends it to the backend that the plan asks for.

Off, for a graph or a custom backend: the graph runs eagerly.
"""

import functools
import hashlib
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch

from torchblame.model.decisions.decision import Decision, decision_id
from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import Rung, Watch
from torchblame.model.front_ends import FrontEnd
from torchblame.model.protocol.events import GraphSeen
from torchblame.model.source import Owner, live_frames, owner, pick_sources
from torchblame.target.capture import disguise
from torchblame.target.decisions import settings
from torchblame.target.decisions.dynamo import ops
from torchblame.target.decisions.dynamo.naming import definition, function_id, graph_name
from torchblame.target.decisions.dynamo.traits import unusual_inputs
from torchblame.target.decisions.limits import outputs, tangents
from torchblame.target.decisions.rungs import backend_for
from torchblame.target.decisions.switchboard import Backend, Switchboard
from torchblame.target.higher_order.bodies import bodies_in
from torchblame.target.higher_order.launches import is_launch, kernel_of, name_of
from torchblame.target.origins import Graph, numbered, op_name, ops_of
from torchblame.target.patching import Patch, assigned, resolve, wrapped

INDUCTOR = "inductor"


def hook(board: Switchboard) -> Patch:
    def call_user_compiler(original: Callable[..., Any], output: Any, gm: Any, *args: Any, **kwargs: Any) -> Any:
        if output.export or not board.steering:
            with board.within(None):
                return original(output, gm, *args, **kwargs)
        holder, attribute = _backend_slot(output)
        planned = _Planned(board, output.root_tx.f_code, getattr(holder, attribute))
        with assigned(holder, **{attribute: planned}):
            return original(output, gm, *args, **kwargs)

    compiler = "torch._dynamo.output_graph:OutputGraph._call_user_compiler"
    return wrapped(compiler, call_user_compiler, takes=("self", "gm"))


class _Planned:
    """Stands in for the script's backend while one graph is compiled. Under DDP it is called for each bucket."""

    def __init__(self, board: Switchboard, code: CodeType, theirs: Backend) -> None:
        self.board, self.code, self.theirs = board, code, theirs
        self.__name__ = getattr(theirs, "__name__", "backend")

    def __call__(self, gm: Any, example_inputs: list[Any], **kwargs: Any) -> Any:
        graph = identify(self.board, self.code, gm)
        graph.backend = self.theirs, kwargs
        with self.board.within(graph):
            return compile_as_planned(self.board, graph, gm, example_inputs)


def compile_as_planned(
    board: Switchboard,
    graph: Graph,
    gm: Any,
    example_inputs: list[Any],
    fakes: list[Any] | None = None,
    *,
    own: Backend | None = None,
    is_checked: bool = True,
) -> Any:
    """Sends the graph to the backend of the plan's rung. If there are `fakes`, that gets them as its inputs.

    `own` takes the place of the graph's backend on the top rung.
    """
    adapt = board.adapt if is_checked else lambda backend, graph: backend
    (theirs, kwargs), rung = graph.backend, board.plan.rung
    name, options, function = _describe(theirs)
    places = {x.device for x in example_inputs if isinstance(x, torch.Tensor)}
    devices = tuple(sorted({place.type for place in places}))
    board.emit(GraphSeen(name, devices, max((p.index + 1 for p in places if p.type == "cuda"), default=0)))
    settings.offer(board, options, devices)
    whole = Decision(Kind.GRAPH, board.id(Kind.GRAPH), graph.name, ops_of(gm.graph.nodes), graph.definition, graph.name)
    is_custom = name != INDUCTOR and rung is Rung.FULL
    if not board.decide(whole) or (is_custom and not board.decide(_custom_backend(name, function))):
        # A run is no cure unless it is seen to get as far as the wrong call, so calls must still be counted.
        eager = backend_for(Rung.DYNAMO, {})
        counts = Watch.EAGER in board.plan.watch or board.plan.until
        return (adapt(eager, graph) if counts else eager)(gm, example_inputs)
    chosen = (own or functools.partial(theirs, **kwargs)) if rung is Rung.FULL else backend_for(rung, options)
    if rung is not Rung.DYNAMO and graph.front_end is FrontEnd.COMPILE:
        chosen = tangents.watching(board, graph, outputs.splitting(board, graph, chosen))

    def planned(gm: Any, example_inputs: list[Any]) -> Any:
        with board.within(graph):
            return ops.compile_allowed(board, gm, list(fakes or example_inputs), chosen)

    graph.unusual_inputs = unusual_inputs(gm, example_inputs)
    graph.keywords = _keywords(theirs, name, options, function)
    return adapt(planned, graph)(gm, example_inputs)


def backend_name(output: Any) -> str:
    return name_of_backend(getattr(*_backend_slot(output)))


def name_of_backend(backend: Any) -> str:
    return _describe(backend)[0]


def _backend_slot(output: Any) -> tuple[Any, str]:
    """Returns the object and attribute that hold the script's backend. Under DDP the object is the graph splitter."""
    splitter = getattr(_innermost(output.compiler_fn), "__self__", None)
    return (splitter, "backend_compile_fn") if hasattr(splitter, "backend_compile_fn") else (output, "compiler_fn")


def _innermost(backend: Any) -> Any:
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return _innermost(backend.theirs) if isinstance(backend, _Planned) else backend  # A workaround has hooks too.


def _describe(backend: Any) -> tuple[str, dict[str, Any], Any]:
    """Returns the backend's name, its Inductor options, and the function behind it."""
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


def _keywords(backend: Any, name: str, options: dict[str, Any], function: Any) -> dict[str, Any]:
    if function is None:
        return {"options": options} if options else {}
    is_registered = resolve("torch._dynamo.backends.registry:_COMPILER_FNS").get(name) is function
    return {"backend": name if is_registered else function, **getattr(_innermost(backend), "kwargs", {})}


def _custom_backend(name: str, function: Any) -> Decision:
    code = getattr(getattr(function, "func", function), "__code__", None)
    defined = pick_sources([(code.co_filename, code.co_firstlineno)]) if code else ()
    return Decision(Kind.BACKEND, decision_id(Kind.BACKEND, name), name, source=defined)


def identify(board: Switchboard, code: CodeType, gm: Any) -> Graph:
    """Names a graph by its function and its content. Dynamo's compile id moves whenever a graph break does."""
    content = " ".join(op_name(node) if node.op.startswith("call") else node.op for node in gm.graph.nodes)
    digest = hashlib.sha256(content.encode()).hexdigest()[:6]
    stack = tuple(frame for frame in live_frames() if owner(frame[0]) in (Owner.USER, Owner.LIBRARY))
    id = f"{function_id(code)}#{digest}"
    if identity := disguise.identity_of(code):
        id = identity.graph
        disguise.rename_nodes(gm)
    graph = Graph(numbered(id, board.names), graph_name(code), stack, definition(code), function_id=function_id(code))
    graph.op_sources = {node.name: graph.sources(node.meta) for node in gm.graph.nodes if node.op.startswith("call")}
    graph.launches = {node.name: name_of(kernel_of(node)) for node in gm.graph.nodes if is_launch(node)}
    outside = {None, *(node.meta.get("stack_trace") for node in gm.graph.nodes if node.op.startswith("call"))}
    for body in bodies_in(gm):
        traces = {node.meta.get("stack_trace") for node in body.gm.graph.nodes if node.op.startswith("call")}
        graph.inside |= dict.fromkeys(traces - outside, f"in {body.title}")
    return graph
