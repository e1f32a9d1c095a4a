"""What is unusual about the inputs of a graph. Some faults lie in an input and not in any op."""

import re
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from torchblame.target.capture.disguise import label_of


def unusual_inputs(gm: Any, example_inputs: list[Any]) -> dict[str, str]:
    """Maps the name of each op that reads an unusual input to a phrase about that input."""
    traits = _input_traits(gm, example_inputs)
    readers = {user for placeholder in traits for user in placeholder.users}
    return {node.name: "; ".join(traits[x] for x in node.all_input_nodes if x in traits) for node in readers}


def _input_traits(gm: Any, example_inputs: list[Any]) -> dict[Any, str]:
    placeholders = [node for node in gm.graph.nodes if node.op == "placeholder"]
    tensors = {node: x for node, x in zip(placeholders, example_inputs, strict=False) if isinstance(x, torch.Tensor)}
    sharing: dict[object, list[Any]] = {}
    for node, tensor in tensors.items():
        if _is_plain(tensor) and tensor.numel() and not tensor._is_zerotensor():
            sharing.setdefault(StorageWeakRef(tensor.untyped_storage()), []).append(node)
    traits = {}
    for group in sharing.values():
        for node in group if len(group) > 1 else ():
            other = group[0] if node is not group[0] else group[1]
            traits[node] = f"{input_name(node)} shares memory with {input_name(other)}"
    return traits | {node: f"{input_name(node)} is {trait}" for node, x in tensors.items() if (trait := _trait(x))}


def input_name(placeholder: Any) -> str:
    source = getattr(placeholder, "_dynamo_source", None)
    return str(placeholder.name) if source is None else readable(source)


def source_name(source: Any) -> str:
    return str(source.name() if callable(source.name) else source.name)


def readable(source: Any) -> str:
    """Turns Dynamo's `L['self']._modules['up']._parameters['weight']` into `self.up.weight`."""
    text = re.sub(r"\b[LG]\['(\w+)'\]", r"\1", source_name(source))
    return label_of(re.sub(r"\._(?:modules|parameters|buffers)\['([^']+)'\]", r".\1", text))


def _is_plain(tensor: Any) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested
    )


def _trait(tensor: Any) -> str | None:
    if isinstance(tensor, torch._subclasses.FakeTensor):
        return None
    if not _is_plain(tensor):
        return f"a {type(tensor).__name__} with layout {tensor.layout}"
    if tensor._is_zerotensor():
        return "a zero tensor with no storage"
    if tensor.is_conj() or tensor.is_neg():
        return "a lazily conjugated or negated view"
    if tensor.numel() == 0:
        return "empty"
    if any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
        return "expanded"
    if tensor.is_complex():
        return "complex"
    return None
