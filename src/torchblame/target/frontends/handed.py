"""A graph that reaches a backend without torch.compile's frame: from export, `aot_compile` or a framework."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import CodeType
from typing import Any

import torch

from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import Rung
from torchblame.model.front_ends import FrontEnd
from torchblame.model.protocol.events import Entered
from torchblame.target.compare.reference.graphs import all_nodes, copy_graph
from torchblame.target.decisions.dynamo.graphs import compile_as_planned, identify
from torchblame.target.decisions.switchboard import Backend, Switchboard
from torchblame.target.failures import mark_as_compilers
from torchblame.target.hosts.held.recompiling import KeptGraph
from torchblame.target.origins import Graph

_MOST_LAYOUTS = 64


def like_dynamos(gm: Any) -> Any:
    """Returns a copy with its inputs first, its fake values where Dynamo keeps them, and no links to earlier graphs."""
    copy = copy_graph(gm)
    body = next(node for node in copy.graph.nodes if node.op != "placeholder")
    for node in copy.graph.find_nodes(op="placeholder"):
        body.prepend(node)
    copy.recompile()
    for node in all_nodes(copy):
        node.meta.pop("from_node", None)
        if "val" in node.meta:
            node.meta.setdefault("example_value", node.meta["val"])
    return copy


def named(board: Switchboard, front_end: FrontEnd, code: CodeType, gm: Any, options: Mapping[str, Any]) -> Graph:
    """Names the graph after `code`. Whatever compiles it again uses ordinary Inductor, with these options."""
    board.emit(Entered(front_end))
    graph, inductor = identify(board, code, gm), torch._TorchCompileInductorWrapper(None, None, None)
    inductor.config = dict(options)
    graph.front_end, graph.backend = front_end, (inductor, {})
    return graph


@contextmanager
def compiling(board: Switchboard) -> Iterator[None]:
    """Marks time in the compiler. Its errors come bare here, where Dynamo would wrap them in a class of its own."""
    with board.compiling():
        try:
            yield
        except Exception as error:
            mark_as_compilers(error)
            raise


def working_on(graph: Graph, gm: Any, work: Callable[[], Any]) -> Any:
    """Does the work on one graph. It is here for a trace to hook."""
    return work()


def compiled(
    board: Switchboard,
    graph: Graph,
    gm: Any,
    examples: list[Any],
    as_written: Callable[[], Any] | None,
    *,
    in_pieces: Backend | None = None,
    is_checked: bool = True,
) -> Callable[..., Any]:
    """Compiles the graph as the plan says, which is by `as_written`, if given, when all of it goes all the way.

    Otherwise it is compiled for each layout of inputs that comes, with `in_pieces` for the program's own backend.
    """
    ordinary, is_first = graph.backend[0], True

    def once_as_written(gm: Any, examples: list[Any]) -> Any:
        """A second compile is for the comparison, and must not repeat what the first did, such as write a file."""
        nonlocal is_first
        was_first, is_first = is_first, False
        with compiling(board):
            return as_written() if was_first and as_written else ordinary(copy_graph(gm), examples)

    if (as_written and board.plan.rung is Rung.FULL and not is_split(board)) or graph.front_end.uses_dynamo:
        backend = ordinary if is_split(board) else once_as_written
        with board.within(graph):
            work = functools.partial(compile_as_planned, board, graph, gm, examples, own=backend, is_checked=is_checked)
            return working_on(graph, gm, work)  # type: ignore[no-any-return]

    kept, by_layout = KeptGraph(graph, gm), dict[object, Any]()

    def for_layout(args: Any) -> Any:
        if (layout := layout_of(args)) not in by_layout:
            if len(by_layout) >= _MOST_LAYOUTS:
                by_layout.clear()
            with compiling(board):
                work = functools.partial(kept.compile, board, args, own=in_pieces, is_checked=is_checked)
                by_layout[layout] = working_on(graph, gm, work)
        return by_layout[layout]

    if not any(isinstance(each, (torch._subclasses.FakeTensor, torch.SymInt)) for each in examples):
        for_layout(examples)
    return lambda *args: for_layout(args)(*args)


def is_split(board: Switchboard) -> bool:
    """Whether the plan may take the graph apart."""
    return any(map(board.touches, (Kind.OP, Kind.BODY_OP, Kind.FAKE_KERNEL, Kind.LIMIT)))


def layout_of(values: Any) -> tuple[object, ...]:
    """Returns all that code which is compiled for these very values may depend on."""
    return tuple(
        (x.shape, x.dtype, x.device, x.requires_grad, x.stride() if x.layout is torch.strided else x.layout)
        if isinstance(x, torch.Tensor)
        else repr(x)
        for x in values
    )
