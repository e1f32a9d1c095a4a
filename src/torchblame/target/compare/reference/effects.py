"""Finds the graphs that must not run a second time, and those that may only with the other ranks simulated."""

from typing import Any

import torch
from torch._higher_order_ops.effects import has_effects
from torch.utils._pytree import tree_leaves

from torchblame.model.checks.comparison import NotCompared
from torchblame.model.source import Owner, owner
from torchblame.target.compare.copies.checksum import state_of
from torchblame.target.compare.reference.collectives import can_be_simulated, has_process_group
from torchblame.target.compare.reference.graphs import all_nodes, holds_wrappers
from torchblame.target.compare.reference.interception import Interceptor
from torchblame.target.crossref.fakes.operators import operator_of, overloads

_COMMUNICATING = ("c10d", "_dtensor", "symm_mem", "fsdp")
_THROUGH_THE_DISPATCHER = tuple(
    f"torch.distributed.{name}" for name in ("tensor", "_tensor", "_functional_collectives", "device_mesh")
)
_EFFECTFUL_HIGHER_ORDER = ("print", "with_effects", "call_torchbind", "invoke_leaf_function")


def rerun_obstacle(gm: Any) -> NotCompared | None:
    for node in all_nodes(gm):
        if node.op == "call_module":  # It keeps its state to itself.
            return NotCompared.UNCOPYABLE
        if node.op != "call_function":
            continue
        if _is_distributed(node.target) and not node.target.__module__.startswith(_THROUGH_THE_DISPATCHER):
            return NotCompared.COLLECTIVE
        if isinstance(node.target, torch._ops.HigherOrderOperator) and node.target.name() in _EFFECTFUL_HIGHER_ORDER:
            return NotCompared.SIDE_EFFECT
        for op in overloads(node.target):
            custom = operator_of(op).custom
            # There is no telling whether a custom op communicates.
            if (_communicates(op) and not can_be_simulated(op)) or (custom and _has_peers()):
                return NotCompared.COLLECTIVE
            if _declares_effects(op, custom) or op.namespace in ("profiler", "streams"):
                return NotCompared.SIDE_EFFECT
    return None


def may_communicate(gm: Any) -> bool:
    """Whether the graph has a collective in it, or a tensor that may hide one."""
    if any(_communicates(op) for node in all_nodes(gm) for op in overloads(node.target)):
        return True
    return has_process_group() and (holds_wrappers(gm) or any(_is_distributed(node.target) for node in all_nodes(gm)))


def runs_others_python(gm: Any) -> bool:
    """Whether the graph calls a custom op, or a function of the program or a library that Dynamo did not trace."""
    targets = [node.target for node in all_nodes(gm) if node.op == "call_function"]
    files = (target.__code__.co_filename for target in targets if hasattr(target, "__code__"))
    is_custom = any(operator_of(op).custom for target in targets for op in overloads(target))
    return is_custom or any(owner(file) in (Owner.USER, Owner.LIBRARY) for file in files)


def _is_distributed(target: Any) -> bool:
    return (getattr(target, "__module__", None) or "").startswith("torch.distributed")


def _communicates(op: Any) -> bool:
    return any(word in op.namespace for word in _COMMUNICATING)


def _declares_effects(op: Any, custom: bool) -> bool:
    if not custom:
        return op is torch.ops.aten._print.default
    kept = torch.fx.node._side_effectful_functions
    return bool(op in kept or op.overloadpacket in kept or has_effects(op))


def _has_peers() -> bool:
    return has_process_group() and torch.distributed.get_world_size() > 1


def has_outputless_ops(gm: Any) -> bool:
    return any(_is_outputless(op) for node in all_nodes(gm) for op in overloads(node.target))


def _is_outputless(op: Any) -> bool:
    """Whether this is a custom op that, going by its schema, does nothing at all."""
    operator = operator_of(op)
    return operator.custom and not operator.returns and not operator.mutated


class OutputlessOps(Interceptor):
    """Notices a custom op with no outputs that leaves its arguments alone too, and so must have a side effect."""

    has_side_effect = False

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not _is_outputless(op):
            return op(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        before = [state_of(tensor, read_data=True) for tensor in tensors]
        op(*args, **kwargs)
        self.has_side_effect |= before == [state_of(tensor, read_data=True) for tensor in tensors]
        return None
