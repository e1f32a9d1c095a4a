"""Sums up the gradients that pass through each autograd node, so that two runs can be compared node by node."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from torchblame.model.protocol.events import Event, Flowed
from torchblame.model.protocol.outcome import Flow
from torchblame.model.source import pick_sources
from torchblame.target.decisions.compiled_autograd import engine
from torchblame.target.origins import frames_in
from torchblame.target.patching import Patch

MOST_FLOWS = 20_000


def watched(emit: Callable[[Event], None]) -> Patch:
    """Reports the gradients into and out of each autograd node, in the ordinary engine and in a captured graph."""
    count = 0

    def record(place: int, node: str, source: Any, side: str, gradients: Sequence[Any], *_: Any) -> None:
        emit(Flowed(Flow(place, node, side, source, tuple(x for gradient in gradients for x in _digest(gradient)))))

    @contextmanager
    def visit(nodes: list[Any]) -> Iterator[None]:
        nonlocal count
        # A leaf was made by no op, so it takes the line of an op that reads it.
        readers = {child: node for node in nodes for child, _ in node.next_functions}
        with ExitStack() as stack:
            leaves = []
            for node in nodes[: max(0, MOST_FLOWS - count) // 2]:
                made_by = readers.get(node, node) if hasattr(node, "variable") else node
                about = node.name().rpartition("::")[2], pick_sources(frames_in(engine.forward_trace(made_by)))
                stack.enter_context(node.register_prehook(functools.partial(record, count, *about, "into")))
                if hasattr(node, "variable"):
                    leaves.append((count + 1, *about, node.variable))
                else:
                    stack.enter_context(node.register_hook(functools.partial(record, count + 1, *about, "out of")))
                count += 2
            yield
            for place, name, source, leaf in leaves:
                record(place, name, source, "out of", [leaf.grad])

    return engine.around_backward(visit)


def _digest(gradient: Any) -> tuple[float, float]:
    """Returns the L1 norm of a gradient, and a weighted sum that also moves when elements change places or signs."""
    if gradient is None:
        return 0.0, 0.0
    values = gradient.detach().to_dense().cpu()
    values = (torch.view_as_real(values.resolve_conj()) if values.is_complex() else values).double().flatten()
    values = values.nan_to_num(nan=1e30, posinf=1e30, neginf=-1e30)
    weights = torch.linspace(0.5, 1.5, values.numel(), dtype=values.dtype, device="cpu")
    return values.abs().sum().item(), (values * weights).sum().item()
