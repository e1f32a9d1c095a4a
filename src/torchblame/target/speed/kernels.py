"""Times each generated kernel, and the ops that eager runs in its place."""

import statistics
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from types import FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torchblame.target.compare.wrapper_calls import WrapperCall, WrapperCalls
from torchblame.target.decisions.inductor.lowerings import nodes_behind
from torchblame.target.errors import device
from torchblame.target.origins import Graph
from torchblame.target.patching import Patch, patches, resolve, wrapped
from torchblame.target.speed.reruns import Call

_ROUNDS = 5
_CPP = "torch._inductor.codegen.cpp"


@dataclass
class Kernels:
    """The kernels of a graph that compute the same ops, as those of its layers do."""

    name: str
    ops: list[Any]
    """The ATen ops that eager runs for them. Those that are more than elementwise come first."""
    is_library: bool
    nodes: list[Any] = field(default_factory=list)
    seconds: float = 0.0
    eager_seconds: float = 0.0
    eager_seconds_of_first: float = 0.0
    """What eager takes for the first of the ops alone."""
    scalar_nodes: list[Any] = field(default_factory=list)
    """Those that are computed in a C++ loop with no SIMD code."""


class KernelTimer:
    def __init__(self) -> None:
        self._wrappers: dict[str, WrapperCalls] = {}
        self._scalar: set[Any] = set()

    @patches
    def listening(self) -> Iterator[Patch]:
        """Learns what each line of a wrapper launches. The graph must be compiled within this."""

        def compile_to_module(original: Callable[..., Any], lowerer: Any) -> Any:
            with (calls := WrapperCalls(lowerer)).listening():
                module = original(lowerer)
            self._wrappers[module.__file__] = calls
            return module

        def generate(original: Callable[..., Any], loop: Any, leaves: list[Any]) -> None:
            original(loop, leaves)
            vectorized = resolve(f"{_CPP}:CppVecKernel")
            if loop.picked_vec_isa and not any(isinstance(each, vectorized) for each in loop.kernels):
                self._scalar.update(node for leaf in leaves for node in nodes_behind(leaf))

        yield wrapped("torch._inductor.graph:GraphLowering.compile_to_module", compile_to_module, takes=("self",))
        yield wrapped(f"{_CPP}:CppKernelProxy.codegen_nodes", generate, takes=("self", "nodes"))

    def kernels(self, graph: Graph, call: Call, compiled: Any, eager: Callable[..., Any]) -> list[Kernels]:
        """Returns the graph's kernels, the slowest first."""
        launches = _typical(lambda seconds: call.timed(compiled, lambda: self._timing(seconds)))
        ops = _typical(lambda seconds: call.timed(eager, lambda: _OpTimer(seconds)))
        # A kernel's origins take in nodes whose results it only reads, so each node goes to the first that has it.
        owners: dict[Any, WrapperCall] = {}
        for launch in launches:
            owners |= {node: launch for node in launch.nodes if node not in owners and _computes(node)}
        # One call of an op may be spread over several kernels, and one op be called many times.
        parts = {(graph.place(node), eager_op(node), launch) for node, launch in owners.items()}
        shares, groups = Counter(_family(op) for _, op, _ in parts), dict[frozenset[Any], Kernels]()
        for launch, seconds in sorted(launches.items(), key=lambda item: -item[1]):
            own = [op for _, op, each in parts if each is launch]
            ranked = sorted(set(own), key=lambda op: (is_elementwise(op), -ops.get(_family(op), 0.0), str(op)))
            is_library = "." in launch.kernel
            group = groups.setdefault(frozenset([is_library, *own]), Kernels(launch.kernel, ranked, is_library))
            group.nodes += [node for node in launch.nodes if owners.get(node) is launch]
            group.scalar_nodes = [node for node in group.nodes if node in self._scalar]
            group.seconds += seconds
            in_eager = [(op, ops.get(_family(op), 0.0) / shares[_family(op)]) for op in own]
            group.eager_seconds += sum(each for _, each in in_eager)
            group.eager_seconds_of_first += sum(each for op, each in in_eager if op is group.ops[0])
        return sorted(groups.values(), key=lambda each: -each.seconds)

    @contextmanager
    def _timing(self, seconds: dict[Any, float]) -> Iterator[None]:
        def entered(frame: FrameType, *_: object) -> Any:
            file, started = frame.f_code.co_filename, 0.0
            launch: WrapperCall | None = None

            def between_lines(frame: FrameType, event: str, argument: object) -> Any:
                nonlocal launch, started
                if launch:
                    device.synchronize()
                    seconds[launch] += perf_counter() - started
                launch = self._wrappers[file].on_line(file, frame.f_lineno) if event == "line" else None
                started = perf_counter()
                return between_lines

            return between_lines if file in self._wrappers else None

        before = sys.gettrace()
        sys.settrace(entered)
        try:
            yield
        finally:
            sys.settrace(before)


class _OpTimer(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, seconds: dict[Any, float]) -> None:
        super().__init__()
        self._seconds = seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        started = perf_counter()
        result = op(*args, **(kwargs or {}))
        device.synchronize()
        self._seconds[_family(op)] += perf_counter() - started
        return result


def eager_op(node: Any) -> Any:
    """Returns the ATen op that the node was made from, if any. FX keeps a copy, which is not equal to the op."""
    op = node.meta.get("original_aten")
    return getattr(op.overloadpacket, op._overloadname) if isinstance(op, torch._ops.OpOverload) else None


def _computes(node: Any) -> bool:
    return (op := eager_op(node)) is not None and not op.is_view


def is_elementwise(op: Any) -> bool:
    return torch.Tag.pointwise in op.tags or _family(op) in ("aten._to_copy", "aten.copy")


def _family(op: Any) -> str:
    """Returns one name for an op's overloads and its in-place form."""
    return str(getattr(op, "overloadpacket", op)).rstrip("_")


def _typical(run: Callable[[dict[Any, float]], object]) -> dict[Any, float]:
    """Returns the median, over several runs, of each entry that a run makes."""
    rounds: list[dict[Any, float]] = [defaultdict(float) for _ in range(_ROUNDS)]
    for seconds in rounds:
        run(seconds)
    return {key: statistics.median(each[key] for each in rounds) for key in list(rounds[0])}
