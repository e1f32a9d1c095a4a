"""One output of a graph that another is computed from. Off: the graph is split right after it.

It is reported only once the program asks autograd for its gradient, in a backward pass that comes through the other.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from msgspec import structs
from torch.utils.weak import WeakIdKeyDictionary

from torchblame.debug_log import swallowing
from torchblame.model.decisions.decision import Decision, decision_id
from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import Watch
from torchblame.model.failure import Ending, Failure
from torchblame.model.limits import INNER_OUTPUT
from torchblame.model.protocol.events import Departed, Noticed
from torchblame.model.source import Owner, Source, distinct, live_frames, owner, pick_sources
from torchblame.target.decisions.dynamo.splitting import compile_runs
from torchblame.target.decisions.switchboard import Backend, Switchboard
from torchblame.target.origins import Graph, op_name
from torchblame.target.patching import Patch, wrapped

Edge = tuple[Any, int]
"""An autograd node, and the number of one of its outputs."""


@dataclass(frozen=True)
class _Output:
    decision: Decision
    traced: Any
    """Dynamo's fake tensor, which has the autograd history that eager would give it."""


_returned = WeakIdKeyDictionary()
"""For each live result of a compiled graph: its `_Output`, and those of its whole autograd node, by number."""


def splitting(board: Switchboard, graph: Graph, backend: Backend) -> Backend:
    """Returns a backend that splits the graph after the outputs that are off, and remembers each call's results."""

    def compile_graph(gm: Any, example_inputs: list[Any]) -> Any:
        calls = [node for node in gm.graph.nodes if node.op.startswith("call")]
        off = {node for node in _differentiable(gm).values() if not board.allows(Kind.LIMIT, [_id(graph, node)])}
        wanted = {node: before not in off for before, node in zip([None, *calls], calls, strict=False)}
        if all(wanted.values()):
            return _remembering(graph, backend, gm, example_inputs)
        return compile_runs(gm, example_inputs, wanted, functools.partial(_remembering, graph, backend))

    return compile_graph


def hook(board: Switchboard) -> Patch:
    def run_backward(original: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
        if _returned:
            with swallowing("looking for gradients of intermediate outputs"):
                _report(board, roots, args[3] if len(args) > 3 else kwargs.get("inputs", ()))
        return original(roots, *args, **kwargs)

    return wrapped("torch.autograd:_engine_run_backward", run_backward, takes=("t_outputs",))


def _id(graph: Graph, node: Any) -> str:
    return decision_id(Kind.LIMIT, graph.function_id, node.name)


def _differentiable(gm: Any) -> dict[int, Any]:
    """Returns the nodes of the outputs that take a gradient, by position, if there are several."""
    results = gm.graph.output_node().args[0]
    nodes = {
        index: node
        for index, node in enumerate(results if isinstance(results, (list, tuple)) else ())
        if isinstance(node, torch.fx.Node) and node.op.startswith("call")
        if isinstance(value := node.meta.get("example_value"), torch.Tensor) and value.requires_grad
    }
    return nodes if len(nodes) > 1 else {}


def _remembering(graph: Graph, backend: Backend, gm: Any, example_inputs: list[Any]) -> Any:
    outputs = {}
    for index, node in _differentiable(gm).items():
        source = graph.op_sources.get(node.name, ())
        decision = INNER_OUTPUT.decision(
            graph.function_id, node.name, ops=(op_name(node),), source=source, graph=graph.name
        )
        outputs[index] = _Output(decision, node.meta["example_value"])
    compiled = backend(gm, example_inputs)

    @functools.wraps(compiled, assigned=())
    def run(*args: Any) -> Any:
        results = compiled(*args)
        with swallowing("remembering a graph's outputs"):
            by_number: dict[int, _Output] = {}
            for index, output in outputs.items():
                if type(results[index].grad_fn).__name__ == "CompiledFunctionBackward":
                    by_number[results[index].output_nr] = output
                    _returned[results[index]] = output, by_number
        return results

    return run if outputs and not isinstance(compiled, torch.nn.Module) else compiled


def _report(board: Switchboard, roots: Iterable[Any], inputs: Iterable[Any]) -> None:
    wanted, reached = {id(each) for each in inputs or ()}, None
    for tensor, (output, by_number) in list(_returned.items()):
        hooks = {owner(file) for file in _files_of((tensor._backward_hooks or {}).values())}
        is_read = id(tensor) in wanted or tensor.retains_grad or Owner.USER in hooks
        # A library's hook may only mark the moment at which the backward gets there.
        if not (is_read or Owner.LIBRARY in hooks) or board.has_met(output.decision.id):
            continue
        reached = reached or _reached(map(_edge, roots))
        fed = (each.traced for number, each in by_number.items() if (tensor.grad_fn, number) in reached)
        if _edge(output.traced) in _reached(_edge(each) for each in fed if each is not output.traced):
            _meet(board, output.decision, pick_sources(live_frames()), is_wrong=is_read)


def _meet(board: Switchboard, decision: Decision, asked_at: tuple[Source, ...], *, is_wrong: bool) -> None:
    decision = structs.replace(decision, source=distinct([*decision.source, *asked_at]))
    board.meet(decision)
    if is_wrong and Watch.EAGER in board.plan.watch:
        message = f"the gradient of an output of {decision.graph} lacks what flows to it through the other outputs"
        failure = Failure(Ending.WRONG, "wrong gradient", "intermediate output", message, decision.source)
        board.emit(Noticed(failure))
        board.emit(Departed(failure))


def _files_of(hooks: Iterable[Any]) -> Iterator[str]:
    """Yields the file of each hook. One that is built in, such as a list's `append`, is taken for the user's."""
    for each in hooks:
        code = getattr(getattr(each, "func", each), "__code__", None)
        yield code.co_filename if code else "<string>"


def _edge(root: Any) -> Edge:
    return root.grad_fn if isinstance(root, torch.Tensor) else root.node, root.output_nr


def _reached(roots: Iterable[Edge]) -> set[Edge]:
    """Returns the edges that a backward pass from these would feed."""
    edges = set(roots)
    seen = {node for node, _ in edges}
    waiting = list(seen - {None})
    while waiting:
        for edge in waiting.pop().next_functions:
            edges.add(edge)
            if edge[0] is not None and edge[0] not in seen:
                seen.add(edge[0])
                waiting.append(edge[0])
    return edges
