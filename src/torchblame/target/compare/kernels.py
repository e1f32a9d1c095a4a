"""Finds the kernels whose output is wrong although their inputs were right, or the one in which the GPU faults.

The generated code is not changed, so nothing is fused otherwise. A line tracer copies each buffer after the kernel
that fills it. The graph that was lowered is then run eagerly, going on from those copies wherever there is one.
"""

import linecache
import math
import operator
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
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
from torchblame.target.compare.reference.ambient import RandomState, accelerators_of
from torchblame.target.compare.wrapper_calls import Result, WrapperCall, WrapperCalls, words_in
from torchblame.target.decisions.inductor.lowerings import node_key
from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.errors import device
from torchblame.target.higher_order.launches import is_launch
from torchblame.target.origins import Graph, ops_of
from torchblame.target.patching import wrapped

_SUMS = (torch.ops.aten.sum, torch.ops.aten.mean)
_ROUNDING_OF_A_SUM = 8 * torch.finfo(torch.float32).eps
_Describe = Callable[[str, Sequence[Any], float, bool], KernelError]
"""Is given a kernel's name, its nodes, its error and whether that is too large."""
_AtLine = Callable[[FrameType, WrapperCall | None, str], None]
"""Is given the wrapper's frame, the call that its last line made, and the text of the next line."""


@dataclass(frozen=True)
class _Copy:
    launch: int
    kernel: str
    result: Result
    value: Any


@contextmanager
def hook(board: Switchboard) -> Iterator[None]:
    def compile_to_module(original: Callable[..., Any], lowerer: Any) -> Any:
        watch = board.plan.watch
        if board.graph is None or not (Watch.KERNELS in watch or Watch.LAUNCHES in watch):
            return original(lowerer)
        calls = WrapperCalls(lowerer)
        with ExitStack() as stack:
            with swallowing("listening to the generation of a wrapper"):
                stack.enter_context(calls.listening())
            module = original(lowerer)
        if not hasattr(module, "call"):
            return module
        call, describe, pending = module.call, partial(_described, board.graph, board.direction), [lowerer.module]
        tracing = partial(_tracing, module.__file__, calls)

        def waiting(args: list[Any]) -> Any:
            def wait(frame: FrameType, made: WrapperCall | None, text: str) -> None:
                try:
                    device.synchronize()
                except RuntimeError:
                    if made:
                        faulted = structs.replace(describe(made.kernel, made.nodes, 1.0, True), faulted=True)
                        board.emit(KernelRan(faulted))
                    raise

            with tracing(wait):
                return call(args)

        def comparing(args: list[Any]) -> Any:
            if not pending or device.is_recording():
                return call(args)
            gm, inputs, copies = pending.pop(), tree_map_only(torch.Tensor, _copied, list(args)), _Copies(calls)
            with tracing(copies.at_line):
                result = call(args)
            with swallowing("comparing kernels"), torch.no_grad(), ExitStack() as stack:
                tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
                stack.callback(RandomState.of(accelerators_of(tensors)).restore)
                tensors.clear()
                for kernel in _KernelInterpreter(gm, copies.taken, describe).kernels(inputs):
                    board.emit(KernelRan(kernel))
            return result

        module.call = waiting if Watch.LAUNCHES in watch else comparing
        return module

    with wrapped("torch._inductor.graph:GraphLowering.compile_to_module", compile_to_module, takes=("self",)):
        yield


def _described(
    graph: Graph, direction: str | None, kernel: str, nodes: Sequence[Any], error: float, wrong: bool
) -> KernelError:
    place = (graph.id, *filter(None, [direction]))
    ids = tuple(decision_id(Kind.LOWERING, *place, node_key(each)) for each in nodes if wrong)
    return KernelError(kernel, ops_of(nodes), graph.sources_of(nodes), error, wrong, direction, ids)


def _copied(tensor: Any) -> Any:
    return torch._prims_common.clone_preserve_strides(tensor.detach())


@contextmanager
def _tracing(file: str, calls: WrapperCalls, at_line: _AtLine) -> Iterator[None]:
    """Calls `at_line` between the lines of the wrapper and of its partitions, unless a CUDA graph is recording them."""

    def entered(frame: FrameType, *_: object) -> Any:
        made: WrapperCall | None = None

        def between_lines(frame: FrameType, event: str, argument: object) -> Any:
            nonlocal made
            is_line = event == "line"
            at_line(frame, made, linecache.getline(file, frame.f_lineno) if is_line else "")
            made = calls.on_line(file, frame.f_lineno) if is_line else None
            return between_lines

        return between_lines if frame.f_code.co_filename == file and not device.is_recording() else None

    before = sys.gettrace()
    sys.settrace(entered)
    try:
        yield
    finally:
        sys.settrace(before)


class _Copies:
    """Copies each result to the CPU once it is complete. On the GPU, a copy could end up in a CUDA graph's pool."""

    def __init__(self, calls: WrapperCalls) -> None:
        self.taken: list[_Copy] = []
        self._calls, self._launches = calls, 0
        self._written: dict[str, tuple[int, str]] = {}

    def at_line(self, frame: FrameType, made: WrapperCall | None, text: str) -> None:
        with swallowing("copying a kernel's results"):
            if made:
                self._launches += 1
                self._written |= dict.fromkeys(made.writes, (self._launches, made.kernel))
                for result in self._calls.results_of(made):
                    self._take(frame, result)
            # Some buffers are in no kernel's arguments, and are copied before their first use.
            for name in words_in(text) - self._written.keys():
                parts = self._calls.parts_of(name)
                if parts and name in frame.f_locals and all(part in self._written for part in parts):
                    self._written[name] = max(self._written[part] for part in parts)
                    if whole := self._calls.result_in(name):
                        self._take(frame, whole)

    def _take(self, frame: FrameType, result: Result) -> None:
        if isinstance(value := frame.f_locals.get(result.variable), torch.Tensor):
            copy = _copied(value) if value.is_cpu else value.detach().cpu()
            self.taken.append(_Copy(*self._written[result.variable], result, copy))


class _KernelInterpreter(torch.fx.Interpreter):
    """Empties `copies`, and drops each as it judges it. Those of a backward graph are as large as the model."""

    def __init__(self, gm: Any, copies: list[_Copy], describe: _Describe) -> None:
        super().__init__(gm)
        self.describe = describe
        self.due: defaultdict[Any, list[_Copy]] = defaultdict(list)
        for copy in copies:
            self.due[copy.result.after].append(copy)
        self.mutated = {copy.result.holder: None for copy in copies if copy.result.holder is not copy.result.after}
        """The tensors that are judged after a later node than their own."""
        self.in_doubt = _given_to_launches(gm) - {copy.result.holder for copy in copies}
        """The tensors to which a user's kernel may have written, with no copy to show it."""
        copies.clear()
        self.known: set[Any] = set()
        """The nodes that have been given the numbers of the compiled code."""
        self.worst: dict[int, KernelError] = {}

    def kernels(self, inputs: list[Any]) -> list[KernelError]:
        """Empties `inputs`, so that each is freed after its last use."""
        values = dict(zip(self.graph.find_nodes(op="placeholder"), inputs, strict=False))
        inputs.clear()
        self.mutated |= {node: values[node] for node in self.mutated.keys() & values.keys()}
        self.run(initial_env=values, enable_io_processing=False)
        release_free_memory()
        return [self.worst[launch] for launch in sorted(self.worst)]

    def run_node(self, node: Any) -> Any:
        value = super().run_node(node)
        if value is None and node.users and "_foreach_" in str(node.target):
            value = self.fetch_args_kwargs_from_env(node)[0][0]  # A pass made it in-place, and left its users.
        if _is_uninitialised(node) and isinstance(value, torch.Tensor) and value.is_floating_point():
            value.fill_(math.nan)  # That shows which elements a user's kernel leaves alone.
        if node in self.mutated:
            self.mutated[node] = value
        for copy in self.due.pop(node, ()):
            if copy.result.holder is node:
                value = self._go_on_from(copy, value)
            else:
                self._go_on_from(copy, self.mutated.pop(copy.result.holder, None))
        return value

    def _go_on_from(self, copy: _Copy, expected: Any) -> Any:
        """Judges the copy, and returns eager's tensor with the copy's numbers in it."""
        result = copy.result
        if not isinstance(expected, torch.Tensor) or copy.value.shape != expected.shape:
            return expected
        actual, members = copy.value.to(expected.device), self._inlined_into(result.nodes)
        is_partial = is_launch(result.after) and expected.is_floating_point()
        differs = any(_is_arbitrary(each) or (_is_uninitialised(each) and not is_partial) for each in members)
        readers = (each for each in members if each is not result.after or not is_launch(each))
        differs = differs or any(not self.in_doubt.isdisjoint(each.all_input_nodes) for each in readers)
        if not differs:
            wanted = torch.where(expected.isnan(), actual, expected) if is_partial else expected
            found = self._judged(copy.kernel, actual, wanted, members)
            if found.wrong and (terms := self._size_of_terms(result)) is not None:
                # A sum whose terms cancel is all rounding.
                is_rounding = (actual - wanted).abs() <= _ROUNDING_OF_A_SUM * terms
                found = self._judged(copy.kernel, actual, torch.where(is_rounding, actual, wanted), members)
            differs = found.wrong
            known = self.worst.setdefault(copy.launch, found)
            # One kernel may have several outputs. The first that is wrong says most.
            if not known.wrong and (found.wrong or found.error > known.error):
                self.worst[copy.launch] = found
        if result.holder.op != "placeholder":
            self.known.add(result.holder)
        is_view = getattr(result.holder.target, "is_view", False) or 0 in expected.stride()
        if is_view:  # It cannot be written to, and stays a view unless later kernels were given other numbers.
            return _copied(actual) if differs else expected
        return expected.copy_(actual)

    def _size_of_terms(self, result: Result) -> Any:
        node = result.holder
        if node is not result.after or getattr(node.target, "overloadpacket", None) not in _SUMS:
            return None
        (terms, *more), options = self.fetch_args_kwargs_from_env(node)
        return node.target(terms.abs(), *more, **options) if terms.is_floating_point() else None

    def _inlined_into(self, nodes: Sequence[Any]) -> list[Any]:
        found, unseen = dict.fromkeys(nodes), list(nodes)
        while unseen:
            for earlier in unseen.pop().all_input_nodes:
                if earlier.op.startswith("call") and earlier not in self.known and earlier not in found:
                    found[earlier] = None
                    unseen.append(earlier)
        return list(found)

    def _judged(self, kernel: str, actual: Any, expected: Any, members: list[Any]) -> KernelError:
        dtypes = {getattr(each.meta.get("val"), "dtype", torch.float32) for each in members}
        apart = gap(numbers(actual).double(), numbers(expected).double())
        error = 1.0 if apart.non_finite else apart.relative
        return self.describe(kernel, members, error, not error <= precision_of(dtypes).without_reference)


def _given_to_launches(gm: Any) -> set[Any]:
    """Returns the tensors that the user's Triton kernels may write to, and their bases."""
    found = {each for node in filter(is_launch, gm.graph.nodes) for each in node.all_input_nodes}
    for node in reversed(gm.graph.nodes):
        if node in found and getattr(node.target, "is_view", False):
            found.add(node.args[0])
    return {node for node in found if isinstance(node.meta.get("val"), torch.Tensor)}


def _is_uninitialised(node: Any) -> bool:
    return "empty" in str(node.target).rpartition(".")[0]


def _is_arbitrary(node: Any) -> bool:
    """Whether the node is random, or a library's scratch space, so that eager need not give the same numbers."""
    if node.target is operator.getitem:
        source, index = str(node.args[0].target), node.args[1]
        is_scratch = ("attention" in source and index > 0) or ("cudnn" in source and index > 2)
        return is_scratch and "backward" not in source
    name, parameters = str(node.target), getattr(getattr(node.target, "_schema", None), "arguments", ())
    if "attention" in name:
        given = dict(zip((each.name for each in parameters), node.args, strict=False)) | dict(node.kwargs)
        return bool(given.get("dropout_p"))
    seeded = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return seeded or "rand" in name or "seed" in name
