"""Finds the inputs that a graph may write to, by running it on copies."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from torchblame.target.compare.copies.snapshots import plain_parts
from torchblame.target.compare.reference.graphs import all_nodes
from torchblame.target.compare.reference.interception import Interceptor, argument
from torchblame.target.crossref.fakes.operators import is_higher_order, operator_of, overloads

_KNOWN_MODULES = ("torch", "_operator", "operator", "math", "builtins")
_RUN_ONCE = ("tag_activation_checkpoint", "wrap", "wrap_with_autocast", "wrap_with_set_grad_enabled", "invoke_subgraph")
"""Higher-order ops that just run their subgraph."""
_UNDECLARED = ("running_mean", "running_var")
"""Batch norm writes to these, although its schema does not say so."""


def storages_of(values: Iterable[Any]) -> set[int]:
    tensors = (leaf for leaf in tree_leaves(list(values)) if isinstance(leaf, torch.Tensor))
    return {part.untyped_storage()._cdata for tensor in tensors for part in plain_parts(tensor)}


class WriteFinder(torch.fx.Interpreter):
    """Runs a graph and collects the storages written. All inputs of non-torch code count: its backward may write."""

    def __init__(self, gm: Any) -> None:
        super().__init__(gm)
        self.written: set[int] = set()
        """Storages, as `storages_of` gives them."""

    def run_node(self, node: Any) -> Any:
        if not node.op.startswith("call"):
            return super().run_node(node)
        given = self.fetch_args_kwargs_from_env(node)
        inside = [each for leaf in tree_leaves(given) if isinstance(leaf, torch.nn.Module) for each in all_nodes(leaf)]
        if any(map(_is_opaque, (node, *inside))):
            self.written |= storages_of(given)
            return super().run_node(node)
        with _Writes(self.written):
            return super().run_node(node)


def _is_opaque(node: Any) -> bool:
    if node.op != "call_function":
        return bool(node.op == "call_module")
    if is_higher_order(op := getattr(node.target, "__wrapped__", node.target)):
        return op.name() not in _RUN_ONCE
    if ops := list(overloads(node.target)):
        return any(operator_of(op).custom for op in ops)
    module = getattr(node.target, "__module__", None) or ""
    return module.partition(".")[0] not in _KNOWN_MODULES or module.startswith("torch._dynamo")


class _Writes(Interceptor):
    def __init__(self, written: set[int]) -> None:
        super().__init__()
        self.written = written

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operator = operator_of(op)
        names = [name for name in operator.arguments if operator.custom or name in (*operator.mutated, *_UNDECLARED)]
        self.written |= storages_of(argument(op, args, kwargs, name) for name in names)
        return op(*args, **kwargs)
