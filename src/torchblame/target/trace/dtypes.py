"""The dtypes that a graph really has. A pass that changes one seldom brings the nodes' fake tensors up to date."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map

if TYPE_CHECKING:
    from torchblame.target.trace.fx import NodeSnapshot


def retyped(states: Sequence["NodeSnapshot"], suspects: Collection[str] | None = None) -> dict[Any, Any]:
    """Returns the dtype of each node that differs from its fake tensor's, among the suspects and what they feed."""
    found: dict[Any, Any] = {}
    values = {state.node: state.value for state in states}

    def stand_in(given: Any) -> Any:
        value = values[given] if isinstance(given, torch.fx.Node) else given
        if isinstance(value, torch.Tensor):
            dtype = found.get(given, value.dtype)
            return torch.empty(list(map(stand_in, value.shape)), dtype=dtype, device="meta")
        if isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
            return value.node._hint  # Asking for it in any other way may add a guard.
        return torch.device("meta") if isinstance(value, torch.device) else value

    for state in states if suspects is None or suspects else ():
        is_suspect = suspects is None or state.node.name in suspects or any(each in found for each in state.inputs)
        if is_suspect and _is_harmless(state) and isinstance(state.value, torch.Tensor):
            with suppress(Exception), _disable_current_modes():  # An op that cannot run keeps the dtype that it had.
                args, kwargs = tree_map(stand_in, (state.args, dict(state.kwargs)))
                if (dtype := state.target(*args, **kwargs).dtype) != state.value.dtype:
                    found[state.node] = dtype
    return found


def _is_harmless(state: "NodeSnapshot") -> bool:
    """Whether it is an op of torch's that stays on the meta device, and so computes and draws nothing."""
    is_torchs = isinstance(state.target, torch._ops.OpOverload) and state.target.namespace in ("aten", "prims")
    has_tensor = any(isinstance(each.meta.get("val"), torch.Tensor) for each in state.inputs)
    return is_torchs and (has_tensor or isinstance(state.kwargs.get("device"), torch.device))
