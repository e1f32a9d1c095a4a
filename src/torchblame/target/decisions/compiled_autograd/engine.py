"""The nodes of one call of backward, in the order in which compiled autograd numbers them."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchblame.target.patching import Patch, wrapped


def around_backward(visit: Callable[[list[Any]], Patch]) -> Patch:
    """Runs each backward pass inside `visit(nodes)`, where `nodes` are its autograd nodes in order."""

    def run_backward(original: Callable[..., Any], roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        # AOTAutograd traces the backward through the same function.
        if any(type(root) not in (torch.Tensor, torch.nn.Parameter) or not root.requires_grad for root in roots):
            return original(roots, *args, **kwargs)
        with visit(_in_order(roots)):
            return original(roots, *args, **kwargs)

    return wrapped("torch.autograd:_engine_run_backward", run_backward)


def remember_forward_lines() -> None:
    """Makes each autograd node keep the stack that made it, from now on."""
    torch.set_anomaly_enabled(True, torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled())


def forward_trace(node: Any) -> str:
    return "".join(node.metadata.get("traceback_", ()))


def _in_order(roots: Sequence[Any]) -> list[Any]:
    """Returns the nodes depth first, each after all that feed it. The root that joins the outputs is left out."""
    starts = [torch.autograd.graph.get_gradient_edge(root).node for root in roots]
    children: dict[Any, list[Any]] = {}
    unseen = list(starts)
    while unseen:
        if (node := unseen.pop()) not in children:
            children[node] = [child for child, _ in node.next_functions if child is not None]
            unseen += children[node]
    waiting = Counter([*starts, *(child for each in children.values() for child in each)])
    order: list[Any] = []
    ready: list[Any] = []
    fed = starts
    while True:
        for node in fed:
            waiting[node] -= 1
            if not waiting[node]:
                ready.append(node)
        if not ready:
            return order
        order.append(ready.pop())
        fed = children[order[-1]]
