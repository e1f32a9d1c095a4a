"""Finds the kernels whose output is wrong although their inputs were right.

The generated code is not changed, so nothing is fused otherwise. A line tracer copies each buffer after the kernel
that fills it. The graph that was lowered is then run eagerly, going on from those copies wherever there is one.
"""

import linecache
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from msgspec import structs
from torch.utils._pytree import tree_map_only

from torchblame.debug_log import swallowing
from torchblame.model.checks.kernels import KernelError
from torchblame.model.decisions.decision import decision_id
from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import Watch
from torchblame.model.protocol.events import KernelRan
from torchblame.target.compare.copies.heap import release_free_memory
from torchblame.target.compare.judging.distance import gap, numbers, precision_of
from torchblame.target.decisions.inductor.lowerings import node_key
from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.higher_order.launches import is_launch
from torchblame.target.origins import Graph, ops_of
from torchblame.target.patching import wrapped

_LAUNCH = re.compile(r"^\s*(?:buf\d+ = )?((?:cpp|triton)_\w+|extern_kernels\.\w+|torch\.ops\.[\w.]+?)(?:\.run)?\(")
_BUFFER = re.compile(r"\bbuf\d+\b")


@dataclass(frozen=True)
class _Copy:
    launch: int
    kernel: str
    value: Any


@contextmanager
def hook(board: Switchboard) -> Iterator[None]:
    def compile_to_module(original: Callable[..., Any], lowerer: Any) -> Any:
        module = original(lowerer)
        if board.graph is None or Watch.KERNELS not in board.plan.watch or not hasattr(module, "call"):
            return module
        graph, direction, call = board.graph, board.direction, module.call
        nodes = _nodes_by_buffer(lowerer)
        pending = [lowerer.module]

        def tapped(args: list[Any]) -> Any:
            if not pending:
                return call(args)
            gm, inputs = pending.pop(), tree_map_only(torch.Tensor, _copied, list(args))
            with _copying(module.__file__) as copies:
                result = call(args)
            with swallowing("comparing kernels"), torch.no_grad(), torch.random.fork_rng(devices=[]):
                known = {nodes[name]: copy for name, copy in copies.items() if name in nodes}
                copies.clear()
                for kernel in _KernelInterpreter(gm, known, graph, direction).kernels(inputs):
                    board.emit(KernelRan(kernel))
            return result

        module.call = tapped
        return module

    with wrapped("torch._inductor.graph:GraphLowering.compile_to_module", compile_to_module, takes=("self",)):
        yield


def _copied(tensor: Any) -> Any:
    return torch._prims_common.clone_preserve_strides(tensor.detach())


def _nodes_by_buffer(lowerer: Any) -> dict[str, Any]:
    """Returns the FX node of each buffer. Mutated buffers are left out, since they hold no single node's value."""
    origins = {buffer.get_name(): buffer.get_origin_node() for buffer in lowerer.buffers}
    return {name: node for name, node in origins.items() if node is not None and name not in lowerer.mutated_buffers}


@contextmanager
def _copying(file: str) -> Iterator[dict[str, _Copy]]:
    copies: dict[str, _Copy] = {}
    lines: list[str] = []

    def after_each_line(frame: FrameType, event: str, argument: object) -> Any:
        if lines and (launch := _LAUNCH.match(lines[-1])):
            for name in set(_BUFFER.findall(lines[-1])) - copies.keys():
                if isinstance(value := frame.f_locals.get(name), torch.Tensor):
                    copies[name] = _Copy(len(lines), launch[1], _copied(value))
        lines.append(linecache.getline(file, frame.f_lineno) if event == "line" else "")
        return after_each_line

    before = sys.gettrace()
    sys.settrace(lambda frame, *_: after_each_line if frame.f_code.co_filename == file else None)
    try:
        yield copies
    finally:
        sys.settrace(before)


class _KernelInterpreter(torch.fx.Interpreter):
    """Takes each copy out of `copies` as it judges it. Those of a backward graph are as large as the model."""

    def __init__(self, gm: Any, copies: dict[Any, _Copy], graph: Graph, direction: str | None) -> None:
        super().__init__(gm)
        self.copies, self.origin, self.direction = copies, graph, direction
        self.with_buffer = set(copies)
        self.in_doubt = _given_to_launches(gm) - self.with_buffer
        self.worst: dict[int, KernelError] = {}

    def kernels(self, inputs: list[Any]) -> list[KernelError]:
        """Empties `inputs`, so that each is freed after its last use."""
        values = dict(zip(self.graph.find_nodes(op="placeholder"), inputs, strict=False))
        inputs.clear()
        self.run(initial_env=values, enable_io_processing=False)
        release_free_memory()
        return [self.worst[launch] for launch in sorted(self.worst)]

    def run_node(self, node: Any) -> Any:
        expected, copy = super().run_node(node), self.copies.pop(node, None)
        if copy is None or not isinstance(expected, torch.Tensor) or copy.value.shape != expected.shape:
            return expected
        members = self._inlined_into(node)
        differs = any(_is_arbitrary(each) or not self.in_doubt.isdisjoint(each.all_input_nodes) for each in members)
        if not differs:
            found = self._judged(copy, expected, members)
            differs = found.wrong
            known = self.worst.setdefault(copy.launch, found)
            # One C++ kernel may hold several loops. The first that is wrong says most.
            if not known.wrong and (found.wrong or found.error > known.error):
                self.worst[copy.launch] = found
        is_view = getattr(node.target, "is_view", False) or 0 in expected.stride()
        if is_view:  # It cannot be written to, and stays a view unless later kernels were given other numbers.
            return _copied(copy.value) if differs else expected
        return expected.copy_(copy.value)

    def _inlined_into(self, node: Any) -> list[Any]:
        found, unseen = {node: None}, [node]
        while unseen:
            for earlier in unseen.pop().all_input_nodes:
                if earlier.op.startswith("call") and earlier not in self.with_buffer and earlier not in found:
                    found[earlier] = None
                    unseen.append(earlier)
        return list(found)

    def _judged(self, copy: _Copy, expected: Any, members: list[Any]) -> KernelError:
        dtypes = {getattr(each.meta.get("val"), "dtype", torch.float32) for each in members}
        apart = gap(numbers(copy.value).double(), numbers(expected).double())
        error = 1.0 if apart.non_finite else apart.relative
        place = (self.origin.id, *filter(None, [self.direction]))
        found = KernelError(copy.kernel, ops_of(members), self.origin.sources_of(members), error, False, self.direction)
        if error <= precision_of(dtypes).without_reference:
            return found
        ids = tuple(decision_id(Kind.LOWERING, *place, node_key(each)) for each in members)
        return structs.replace(found, wrong=True, lowerings=ids)


def _given_to_launches(gm: Any) -> set[Any]:
    """Returns the tensors that the user's Triton kernels may write to, and their bases. No copy shows such a write."""
    found = {each for node in filter(is_launch, gm.graph.nodes) for each in node.all_input_nodes}
    for node in reversed(gm.graph.nodes):
        if node in found and getattr(node.target, "is_view", False):
            found.add(node.args[0])
    return {node for node in found if isinstance(node.meta.get("val"), torch.Tensor)}


def _is_arbitrary(node: Any) -> bool:
    """Whether the node is random or uninitialised, so that eager need not give the same numbers."""
    seeded = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    name = str(node.target)
    return (seeded and "attention" not in name) or any(word in name for word in ("empty", "rand", "seed"))
