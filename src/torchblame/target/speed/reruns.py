"""Makes a call of a graph again on copies, and times it."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from time import perf_counter
from typing import Any

import torch

from torchblame.model.memory import free_memory
from torchblame.target.compare.copies.snapshots import Snapshot
from torchblame.target.compare.graph import is_constant
from torchblame.target.compare.reference import effects, graphs
from torchblame.target.compare.reference.ambient import Ambient, accelerators_of
from torchblame.target.compare.subject import leaves_of
from torchblame.target.errors import device
from torchblame.target.higher_order.plain import made_plain


class NoRerunError(Exception):
    """The graph may not be run again. The text says why, and reads well after "it"."""


class EagerGraph:
    def __init__(self, gm: Any) -> None:
        if effects.may_communicate(gm):
            raise NoRerunError("communicates with other ranks")
        if effects.rerun_obstacle(gm) or effects.has_outputless_ops(gm):
            raise NoRerunError("may have effects that must not happen twice")
        traced = graphs.copy_graph(gm)
        graphs.fix_negative_powers(traced)
        self.held = graphs.lift_tensors(traced)
        self.forward = made_plain(traced).forward
        self.whole_storage = graphs.reads_whole_storage(gm)
        values = (node.meta.get("example_value") for node in gm.graph.nodes if node.op.startswith("call"))
        self.computed = [0, *(_bytes_of(each) for each in leaves_of(list(values)) if isinstance(each, torch.Tensor))]
        """The bytes of each op's result, in the first call."""


class Call:
    """One call, as it is about to be made. The job's own tensors must stay as they are while this is in use."""

    def __init__(self, eager: EagerGraph, args: Sequence[Any], *, has_backward: bool) -> None:
        self._args, self._has_backward = [*args, *eager.held], has_backward
        if not all(isinstance(each, torch.Tensor) or is_constant(each) for each in self._args):
            raise NoRerunError("has inputs that cannot be copied")
        tensors = [each for each in self._args if isinstance(each, torch.Tensor)]
        self._snapshot = Snapshot(tensors, whole_storage=eager.whole_storage, read_only=range(len(tensors)))
        # A GPU raises when it is full, but the host's kernel would kill the job. Eager keeps what its backward needs.
        computed = sum(eager.computed) if torch.is_grad_enabled() else 4 * max(eager.computed)
        if all(each.is_cpu for each in tensors) and 2 * self._snapshot.nbytes + computed > free_memory():
            raise NoRerunError("needs more memory than is free")
        self.ambient = Ambient.now(accelerators_of(tensors))

    def copies(self) -> tuple[list[Any], list[Any]]:
        """Returns the arguments with copies of the tensors, and the leaves that get their gradients."""
        tensors, leaves = self._snapshot.copies()
        supply = iter(tensors)
        args = [next(supply) if isinstance(each, torch.Tensor) else each for each in self._args]
        return args, [leaf for leaf in leaves if leaf is not None]

    def timed(
        self, function: Callable[..., Any], watch: Callable[[], AbstractContextManager[Any]] = nullcontext
    ) -> tuple[float, float]:
        """Returns the seconds of the forward and the backward pass, each of which runs within `watch()`."""
        with self.ambient.again():
            args, leaves = self.copies()
            forward, outputs = _timed(watch(), function, *args)
            roots = [each for each in leaves_of(outputs) if isinstance(each, torch.Tensor) and each.requires_grad]
            if not (self._has_backward and roots and leaves):
                return forward, 0.0
            given = [torch.ones_like(root) for root in roots]
            return forward, _timed(watch(), torch.autograd.grad, roots, leaves, given, allow_unused=True)[0]


def _bytes_of(fake: Any) -> int:
    sizes = () if fake.is_nested or fake._is_view() else graphs.concrete(list(fake.shape))
    return int(math.prod(size or 0 for size in sizes) * fake.element_size())


def _timed(watch: AbstractContextManager[Any], function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    device.synchronize()
    with watch:
        started = perf_counter()
        result = function(*args, **kwargs)
    device.synchronize()
    return perf_counter() - started, result
