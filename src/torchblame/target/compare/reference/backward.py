"""Listens to the program's own backward pass: the gradients that enter a call, and those that leave it.

Nothing is added to the autograd graph and no backward is run on it, so donated buffers, `retain_graph` and the lazy
compilation of the backward graph stay as the program has them.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch._dynamo import compiled_autograd

from torchblame.debug_log import swallowed
from torchblame.model.checks.comparison import NotCompared
from torchblame.target.compare.copies.snapshots import is_tracked
from torchblame.target.compare.copies.wrappers import arranged_alike, is_sparse, is_wrapper, map_parts, parts_of
from torchblame.target.compare.reference.ambient import never_traced
from torchblame.target.compare.reference.collectives import CollectiveLog
from torchblame.target.compare.reference.cuda_graphs import is_capturing

GradientEdge = tuple[Any, int]
Gradients = dict[int, Any]
GradientListener = Callable[[Gradients, Gradients], None]
"""Is given the gradients that came in, by result, and those that left, by input. None is one that never left."""


def compiled_backwards() -> int:
    """Returns how many backward passes compiled autograd has traced in this process."""
    return int(torch._dynamo.utils.counters.get("compiled_autograd", {}).get("captures", 0))


class _LeafReader(torch.autograd.Function):
    """Exposes a leaf's AccumulateGrad node. torch finds that through a view, which not every kind of tensor has."""

    @staticmethod
    def forward(ctx: Any, leaf: Any) -> Any:
        return torch.empty(())


def _edge(tensor: Any) -> GradientEdge | None:
    if not isinstance(tensor, torch.Tensor) or not is_tracked(tensor):
        return None
    if tensor.grad_fn is not None:
        return tensor.grad_fn, tensor.output_nr
    if is_wrapper(tensor) or is_sparse(tensor):
        with torch.enable_grad():
            read = _LeafReader.apply(tensor)
        return read.grad_fn.next_functions[0][0], 0
    edge = torch.autograd.graph.get_gradient_edge(tensor)
    return edge.node, edge.output_nr


class Boundary:
    """Where the autograd graph ended before a call."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        self.inputs = {edge: index for index, tensor in enumerate(inputs) if (edge := _edge(tensor))}
        self.bases = {edge for tensor in inputs if tensor.requires_grad and (edge := _edge(tensor._base))}
        self.first_node = torch.autograd._get_sequence_nr()
        self._count = len(inputs)

    def follow_leaves(self, results: Sequence[Any], reached: set[GradientEdge]) -> None:
        """Moves on to the new node of a leaf whose `data` the call replaced. `results` end with the inputs."""
        for old, index in [each for each in self.inputs.items() if each[0] not in reached]:
            tensor = results[index - self._count]
            if tensor.is_leaf and (new := _edge(tensor)) in reached:
                self.inputs[new] = self.inputs.pop(old)

    def precedes(self, edge: GradientEdge) -> bool:
        """Whether the call made this edge's node. Each thread numbers its own nodes, and leaves have the top number."""
        return edge not in self.inputs and self.first_node <= edge[0]._sequence_nr() < torch.autograd._get_sequence_nr()


class BackwardHooks:
    """Reports the first backward pass through one call. It holds none of the call's nodes, so it dies with them.

    If all gradients leave by one node, as those of compiled code do, it reports as soon as that node has run. Nothing
    has touched them or the inputs by then, so it copies none. Otherwise it reports at the end of the pass.
    """

    def __init__(
        self,
        listener: GradientListener,
        give_up: Callable[[NotCompared], None],
        on_start: Callable[[], None],
        log: CollectiveLog | None,
    ) -> None:
        self._on_start: Callable[[], None] | None = on_start
        self._log, self._recording = log, ExitStack()
        self._listener: GradientListener | None = listener
        self._give_up = give_up
        self._obstacle: NotCompared | None = None
        self._handles: list[Any] = []
        self._inputs: dict[int, Any] = {}
        self._wanted: list[int] | None = None
        self._arrived: Gradients = {}
        self._internal: Gradients = {}
        self._left: Gradients = {}

    @property
    def waiting(self) -> bool:
        return self._listener is not None and bool(self._handles)

    def attach(self, boundary: Boundary, results: Sequence[Any]) -> bool:
        """Hooks the nodes that the call made, and returns whether there are any.

        `results` are its outputs, and its inputs as they are now.
        """
        entries: dict[GradientEdge, int] = {}
        for index, result in enumerate(results):
            # A leaf's node is slow to find, and no call makes it.
            if not getattr(result, "is_leaf", True) and (edge := _edge(result)) and boundary.precedes(edge):
                entries.setdefault(edge, index)
        if not entries:
            return False
        # A later write to a view sends its gradient straight to the base. Such entries get negative numbers.
        for index in list(entries.values()):
            if (edge := _edge(results[index]._base)) and boundary.precedes(edge):
                entries.setdefault(edge, -1 - index)
        nodes = _made_by_call(boundary, [node for node, _ in entries])
        reached = {edge for node in nodes for edge in node.next_functions}
        boundary.follow_leaves(results, reached)
        if torch._dynamo.config.compiled_autograd or compiled_autograd.compiled_autograd_enabled:
            self.close(NotCompared.COMPILED_AUTOGRAD)
        elif reached & boundary.bases:
            self._hook(nodes, entries, {})
            self.abandon(NotCompared.SHARED_HISTORY)
        else:
            self._inputs = {index: edge[0] if edge in reached else None for edge, index in boundary.inputs.items()}
            self._hook(nodes, entries, boundary.inputs)
            if self._log:
                self._recording.enter_context(self._log.recording_in(nodes))
        return True

    def abandon(self, reason: NotCompared) -> None:
        """Lets go of the listener. The reason is reported only if a backward pass does come."""
        self._recording.close()
        self._obstacle, self._listener, self._on_start, self._inputs = reason, None, None, {}

    def close(self, reason: NotCompared | None = None) -> None:
        for handle in self._handles:
            handle.remove()
        self._recording.close()
        self._listener = self._on_start = self._obstacle = None
        self._handles, self._inputs, self._arrived, self._internal, self._left = [], {}, {}, {}, {}
        if reason:
            self._give_up(reason)

    def _hook(self, nodes: list[Any], entries: dict[GradientEdge, int], exits: dict[GradientEdge, int]) -> None:
        slots: dict[Any, dict[int, int]] = {}
        for (node, slot), index in entries.items():
            slots.setdefault(node, {})[slot] = index
        self._handles = [node.register_prehook(self._adder(self._arrived, each)) for node, each in slots.items()]
        only_exit = sum(any(edge in exits for edge in node.next_functions) for node in nodes) == 1
        for node in nodes:
            for sums, edges, last in ((self._internal, entries, False), (self._left, exits, only_exit)):
                if each := {slot: edges[edge] for slot, edge in enumerate(node.next_functions) if edge in edges}:
                    self._handles.append(node.register_hook(self._adder(sums, each, last=last)))

    def _adder(self, sums: Gradients, indices: dict[int, int], *, last: bool = False) -> Callable[..., None]:
        @never_traced
        def hook(gradients: Sequence[Any], *_: Any) -> None:
            # Compiled autograd traces hooks, and should find nothing in this one.
            if not torch.compiler.is_compiling():
                self._add(sums, indices, gradients, last)

        return hook

    @torch.compiler.disable
    def _add(self, sums: Gradients, indices: dict[int, int], gradients: Sequence[Any], last: bool) -> None:
        if self._obstacle:
            self.close(self._obstacle)
        elif self._listener and is_capturing():
            self.close(NotCompared.CAPTURING)
        if self._listener is None or self._on_start is None or compiled_autograd.in_compiled_autograd_region:
            return
        try:
            if self._wanted is None:
                self._wanted = [index for index, node in self._inputs.items() if node is None or _is_wanted(node)]
                torch.autograd.Variable._execution_engine.queue_callback(self._finish)
                self._on_start()
            for slot, index in indices.items():
                if (gradient := gradients[slot]) is not None and index in sums:
                    sums[index] = _sum(sums[index], gradient)
                elif gradient is not None:
                    sums[index] = map_parts(lambda _, part: part if last else part.clone(), gradient)
        except Exception:  # Whatever goes wrong on our side, the program carries on.
            swallowed("summing gradients")
            self.close(NotCompared.FAILED)
        if last:
            self._finish()

    @torch.compiler.disable
    def _finish(self) -> None:
        listener, arrived, internal, left = self._listener, self._arrived, self._internal, self._left
        self.close()
        if listener is None:
            return
        # What reached a result from another result of the same call did not come from the program.
        try:
            came = {i: _sum(total, internal[i], -1) if i in internal else total for i, total in arrived.items()}
            to_bases = [part for index in list(came) if index < 0 for part in parts_of(came.pop(index)).values()]
            shared = any(part.nan_to_num().any() for part in to_bases if part.is_floating_point() or part.is_complex())
        except Exception:
            swallowed("collecting gradients")
            self._give_up(NotCompared.FAILED)
            return
        if shared:
            self._give_up(NotCompared.SHARED_HISTORY)
        elif came:
            wanted = {index: left.get(index) for index in self._wanted or ()}
            for sums in (arrived, internal, left):  # The listener may then free what it is done with.
                sums.clear()
            listener(came, wanted)


def _sum(total: Any, gradient: Any, sign: int = 1) -> Any:
    """Returns `total + sign * gradient`. DTensors are added part by part, since their own addition may communicate."""
    if not hasattr(total, "placements"):
        return total.add(map_parts(lambda _, part: part, gradient), alpha=sign)
    if not arranged_alike(total, gradient):
        raise TypeError("these gradients cannot be added without the other ranks")
    others = parts_of(gradient)
    return map_parts(lambda path, part: part.add(others[path].detach(), alpha=sign), total)


def _made_by_call(boundary: Boundary, roots: list[Any]) -> list[Any]:
    found = dict.fromkeys(roots)
    unseen = list(found)
    while unseen:
        for edge in unseen.pop().next_functions:
            node = edge[0]
            if node is not None and node not in found and boundary.precedes(edge):
                found[node] = None
                unseen.append(node)
    return list(found)


def _is_wanted(node: Any) -> bool:
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # It refuses to answer for just those leaves that torch.autograd.grad was asked about.
        return True
