"""The tensors that an exported program holds or writes to."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from torchblame.target.compare.copies.checksum import state_of
from torchblame.target.compare.copies.snapshots import is_plain
from torchblame.target.compare.reference.graphs import all_nodes
from torchblame.target.compare.reference.interception import argument
from torchblame.target.crossref.fakes.operators import operator_of

_STATISTICS = ("running_mean", "running_var")


def tensors_of(module: Any) -> dict[str, Any]:
    return dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])


def copies_of(tensors: dict[str, Any]) -> dict[str, Any]:
    return {name: each.detach().clone() for name, each in tensors.items()}


def marks_of(tensors: dict[Any, Any]) -> dict[Any, object]:
    """Returns for each tensor what tells whether it has changed, even through `.data`."""
    return {name: state_of(each, read_data=True) if is_plain(each) else id(each) for name, each in tensors.items()}


def written_by(program: Any) -> tuple[set[str], set[int]]:
    """Returns the names of the buffers and parameters that it writes to, and the places of such inputs."""
    signature = program.graph_signature
    memory = {_memory(value) for node in all_nodes(program.graph_module) for value in _written(node)} - {None}
    declared = {spec.target for spec in signature.output_specs if spec.kind.name.endswith("MUTATION")}
    names, places, place = set(), set(), 0
    for node, spec in zip(program.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
        is_written = _memory(node.meta.get("val")) in memory or not declared.isdisjoint(
            {spec.target, node.name} - {None}
        )
        if spec.kind.name == "USER_INPUT":
            places |= {place} if is_written else set()
            place += 1
        elif is_written:
            names.add(spec.target)
    return names, places


def returns_only_new_tensors(gm: Any) -> bool:
    """Whether each output is a tensor with memory of its own. A package may return any other in another form."""
    given = {_memory(node.meta.get("val")) for node in gm.graph.nodes if node.op in ("placeholder", "get_attr")}
    outputs = [_memory(getattr(each, "meta", {}).get("val")) for each in gm.graph.output_node().args[0]]
    return len(set(outputs) - given - {None}) == len(outputs)


def _written(node: Any) -> Iterator[Any]:
    if isinstance(op := node.target, torch._ops.OpOverload):
        is_training = any(argument(op, node.args, node.kwargs, flag) for flag in ("training", "use_input_stats"))
        for name in (*operator_of(op).mutated, *(_STATISTICS if is_training and "functional" not in str(op) else ())):
            given = tree_leaves(argument(op, node.args, node.kwargs, name))
            yield from (each.meta.get("val") for each in given if isinstance(each, torch.fx.Node))


def _memory(value: Any) -> StorageWeakRef | None:
    has_memory = isinstance(value, torch.Tensor) and value.layout is torch.strided
    return StorageWeakRef(value.untyped_storage()) if has_memory else None
