"""Compiles some runs of a Dynamo graph's nodes, and leaves the rest to run eagerly between them."""

import itertools
import operator
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from torchblame.target.decisions.switchboard import Backend
from torchblame.target.higher_order.plain import made_plain
from torchblame.target.patching import assigned

_TOGGLE = "_set_grad_enabled"


def compile_runs(gm: Any, example_inputs: list[Any], wanted: Mapping[Node, bool], backend: Backend) -> Any:
    """Compiles each run of the ops that are `wanted`, and returns a function that runs the whole graph.

    Other calls, such as of `size`, go with the op before them. Nothing is reordered, since ops may mutate inputs.
    """
    whole = Graph()
    values: dict[Node, Node] = {}
    for node in gm.graph.nodes:
        if node.op in ("placeholder", "get_attr"):
            values[node] = whole.node_copy(node)
    numbers = _numbers(gm)
    for compiled, nodes in _runs(gm, wanted):
        for node in nodes:
            if not compiled or node in numbers:
                values[node] = whole.node_copy(node, values.__getitem__)
        if not compiled:
            continue
        part, inputs, outputs = _extract(gm, nodes, numbers)
        call = whole.call_function(_CompiledPart(part), tuple(values[node] for node in inputs))
        values |= {node: whole.call_function(operator.getitem, (call, i)) for i, node in enumerate(outputs)}
    whole.node_copy(gm.graph.output_node(), values.__getitem__)
    split = GraphModule(gm, whole)
    mode = torch._guards.TracingContext.get().fake_mode
    with assigned(mode, allow_non_fake_inputs=True):
        _PartCompiler(split, backend, mode).run(*_fake(example_inputs, mode))
    return made_plain(split).forward


def _runs(gm: Any, wanted: Mapping[Node, bool]) -> Iterator[tuple[bool, list[Node]]]:
    on = next(iter(wanted.values()))
    choice = {node: (on := wanted.get(node, on)) for node in gm.graph.nodes if node.op.startswith("call")}
    toggles = [node for node in choice if _name(node) == _TOGGLE]
    opening = {*toggles[::2], *(node for node in choice if _name(node).startswith("_enter_"))}
    for later, node in itertools.pairwise(reversed(choice)):
        choice[node] = choice[later] if node in opening else choice[node]
    # A compiled part must leave autocast and the grad mode as it found them. Each switch that is taken out
    # splits its run, which may strand more.
    while stranded := [node for on, run in _grouped(choice) if on for node in _unpaired_switches(run)]:
        choice |= dict.fromkeys(stranded, False)
    return ((on and any(node in wanted for node in run), run) for on, run in _grouped(choice))


def _grouped(choice: Mapping[Node, bool]) -> list[tuple[bool, list[Node]]]:
    return [(on, list(run)) for on, run in itertools.groupby(choice, choice.__getitem__)]


def _unpaired_switches(run: list[Node]) -> list[Node]:
    inside = set(run)
    toggles = [node for node in run if _name(node) == _TOGGLE]
    entries = [node for node in run if _name(node).startswith("_enter_") and not inside.issuperset(node.users)]
    exits = [node for node in run if _name(node).startswith("_exit_") and not inside.issuperset(node.all_input_nodes)]
    return [*(toggles[-1:] if len(toggles) % 2 else []), *entries, *exits]


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", "")


def _extract(gm: Any, nodes: list[Node], numbers: set[Node]) -> tuple[GraphModule, list[Node], list[Node]]:
    """Returns the nodes as a graph of their own, with their names kept, and the nodes that it takes and gives."""
    inside = set(nodes)
    # Inductor cannot take a symbolic float as an input, so arithmetic on Python numbers is done again in each part.
    included = set(nodes)
    for node in reversed(gm.graph.nodes):
        if node in numbers and not included.isdisjoint(node.users):
            included.add(node)
    body = [node for node in gm.graph.nodes if node in included]
    read = list(dict.fromkeys(x for node in body for x in node.all_input_nodes if x not in included))
    # Inductor learns the value of a symbolic size from an input, so every part gets all of them.
    symbols = [node for node in gm.graph.find_nodes(op="placeholder") if _is_symbol(node)]
    inputs = list(dict.fromkeys([*symbols, *(node for node in read if node.op != "get_attr")]))
    outputs = [node for node in nodes if not inside.issuperset(node.users) and node not in numbers]
    graph = Graph()
    values = {node: graph.placeholder(node.name) for node in inputs}
    for node, placeholder in values.items():
        placeholder.meta["example_value"] = node.meta.get("example_value")
    for node in [*(node for node in read if node.op == "get_attr"), *body]:
        values[node] = graph.node_copy(node, values.__getitem__)
    graph.output(tuple(values[node] for node in outputs))
    return GraphModule(gm, graph), inputs, outputs


def _numbers(gm: Any) -> set[Node]:
    """Returns the nodes that hold a Python float which was passed to the graph, or arithmetic on such."""
    numbers: set[Node] = set()
    for node in gm.graph.nodes:
        if node.op.startswith("call") and isinstance(node.meta.get("example_value"), torch.SymFloat):
            unwraps = node.target == "item" and getattr(node.args[0].meta.get("grapharg"), "pass_arg_as_tensor", False)
            if unwraps or all(x in numbers or (_is_symbol(x) and x.op == "placeholder") for x in node.all_input_nodes):
                numbers.add(node)
    return numbers


def _is_symbol(node: Node) -> bool:
    return isinstance(node.meta.get("example_value"), torch.SymInt)


class _CompiledPart:
    def __init__(self, gm: GraphModule) -> None:
        self.__name__ = "compiled_part"
        self.gm = gm
        self.compiled: Any = None

    def __call__(self, *args: Any) -> Any:
        return self.compiled(*args)


def _fake(value: Any, mode: Any) -> Any:
    if isinstance(value, list):
        return [_fake(item, mode) for item in value]
    return torch._dynamo.utils.to_fake_tensor(value, mode) if isinstance(value, torch.Tensor) else value


class _PartCompiler(torch.fx.Interpreter):
    """Runs the split graph on fake tensors, which gives each part the inputs and the modes to be compiled with."""

    def __init__(self, split: GraphModule, backend: Backend, mode: Any) -> None:
        super().__init__(split)
        self.backend, self.mode = backend, mode
        self.extra_traceback = False

    def run_node(self, node: Node) -> Any:
        part = node.target
        if not isinstance(part, _CompiledPart):
            with self._faking():
                return super().run_node(node)
        args, _ = self.fetch_args_kwargs_from_env(node)
        # The backend may change the graph that it is given.
        untouched = Graph()
        untouched.output(untouched.graph_copy(part.gm.graph, {}))
        eager = GraphModule(part.gm, untouched)
        part.compiled = self.backend(part.gm, list(args))
        with self._faking():
            return eager(*args)

    @contextmanager
    def _faking(self) -> Iterator[None]:
        shapes = self.mode.shape_env
        with self.mode, shapes.ignore_fresh_unbacked_symbols() if shapes else nullcontext():
            yield
