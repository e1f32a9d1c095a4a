"""Copies of a Dynamo graph, and what can be read from its nodes."""

import copy
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

from torchblame.target.compare.copies.wrappers import is_wrapper, map_parts
from torchblame.target.decisions.dynamo.traits import input_name
from torchblame.target.higher_order.launches import is_launch

_REACH_PAST_A_VIEW = ("as_strided", "resize_", "set_", "storage")


def copy_graph(gm: Any) -> Any:
    """Returns a copy that shares tensors with the original and no nodes, so a backend may change either."""
    graph = Graph()
    copies: dict[Node, Node] = {}
    for node in gm.graph.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        if hasattr(node, "_dynamo_source"):
            copies[node]._dynamo_source = node._dynamo_source
    twin = GraphModule(gm, graph)
    for name, child in list(twin.named_children()):
        if isinstance(child, GraphModule):
            setattr(twin, name, copy_graph(child))
    # Dynamo leaves notes for AOTAutograd on the module.
    for name in vars(gm).keys() - vars(twin).keys() - {"forward"}:
        setattr(twin, name, vars(gm)[name])
    twin.meta = copy.copy(gm.meta)
    return twin


def fix_negative_powers(gm: Any) -> None:
    """Calls `pow` for a negative base. FX writes `(-2) ** x` without brackets, which would make eager wrong."""
    for module in (module for module in gm.modules() if isinstance(module, GraphModule)):
        for node in module.graph.find_nodes(op="call_function", target=operator.pow):
            if isinstance(node.args[0], (int, float)) and node.args[0] < 0:
                node.target = pow
                module.recompile()


def lift_tensors(gm: Any) -> list[Any]:
    """Turns the tensors that the graph holds into its last inputs, so that it can run on copies of them too."""
    lifted = []
    body = next(node for node in gm.graph.nodes if node.op != "placeholder")
    anchor = body.prev
    for node in list(gm.graph.find_nodes(op="get_attr")):
        held = torch.fx.graph_module._get_attr(gm, node.target)
        if isinstance(held, torch.Tensor):
            with gm.graph.inserting_after(anchor):
                anchor = gm.graph.placeholder(f"held_{node.name}")
            node.replace_all_uses_with(anchor)
            gm.graph.erase_node(node)
            lifted.append(held)
    if lifted:
        gm.recompile()
    return lifted


def input_names(gm: Any) -> list[str]:
    return [input_name(node) for node in gm.graph.nodes if node.op == "placeholder"]


def all_nodes(gm: Any) -> Iterator[Node]:
    """Yields the nodes of the graph and of nested graphs, such as the backward of an autograd.Function."""
    return (node for module in gm.modules() if isinstance(module, GraphModule) for node in module.graph.nodes)


def dtypes_in(gm: Any) -> set[Any]:
    """Returns the dtypes of the graph's values, or none if it has a wrapper subclass, which may compute in any."""
    return set() if holds_wrappers(gm) else {value.dtype for value in _values(gm) if isinstance(value, torch.Tensor)}


def holds_wrappers(gm: Any) -> bool:
    return any(map(is_wrapper, _values(gm)))


def _values(gm: Any) -> list[Any]:
    return list(tree_leaves([node.meta.get("example_value") for node in all_nodes(gm)]))


def reads_whole_storage(gm: Any) -> bool:
    """A Triton kernel is given a pointer, from which it may go anywhere."""
    return calls_any(gm, _REACH_PAST_A_VIEW) or any(map(is_launch, all_nodes(gm)))


def calls_any(gm: Any, words: tuple[str, ...]) -> bool:
    """Whether the name of some op in the graph contains one of the words."""
    names = {getattr(node.target, "__name__", str(node.target)) for node in all_nodes(gm) if node.op.startswith("call")}
    return any(word in name for name in names for word in words)


def concrete(example_inputs: list[Any]) -> list[Any]:
    """Replaces each symbolic number by its hint."""
    symbolic = (torch.SymInt, torch.SymFloat, torch.SymBool)
    return [getattr(value.node, "hint", value) if isinstance(value, symbolic) else value for value in example_inputs]


def with_made_up_tensors(example_inputs: list[Any]) -> list[Any]:
    """Replaces fake tensors by zeros, which will do to make the compiler raise again. DDP compiles on fakes."""

    def real(fake: Any) -> Any:
        shape, strides = (concrete(list(sizes)) for sizes in (fake.shape, fake.stride()))
        tensor = torch.empty_strided(shape, strides, dtype=fake.dtype, device=fake.device)
        tensor.untyped_storage().fill_(0)
        return tensor.requires_grad_(fake.requires_grad)

    def made_up(value: Any) -> Any:
        if not torch._subclasses.fake_tensor.is_fake(value):
            return value
        if not is_wrapper(value):
            return real(value)
        return map_parts(lambda _, part: real(part), value).requires_grad_(value.requires_grad)

    return [made_up(each) for each in concrete(example_inputs)]


def is_dry_run() -> bool:
    """Whether a fake mode is on, as when DDP calls each compiled bucket once to learn the inputs of the next."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
