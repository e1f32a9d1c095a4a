"""Hands every op that runs on real tensors to the cross-checker."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from torchblame.model.checks.mismatch import Seen, Skip
from torchblame.target.crossref.checker import CrossChecker
from torchblame.target.crossref.fakes.calls import OpCall
from torchblame.target.crossref.fakes.kernels import run_composite, run_real
from torchblame.target.crossref.fakes.operators import Operator, is_higher_order, operator_of
from torchblame.target.crossref.fakes.origins import current_stage, running_node
from torchblame.target.crossref.kernel_writes import LaunchWatcher
from torchblame.target.higher_order.launches import LAUNCHES
from torchblame.target.patching import wrapped

_TRACERS = tuple(getattr(torch._C._TorchDispatchModeKey, name) for name in ("FAKE", "PROXY", "FUNCTIONAL"))
_CONTROL_FLOW = frozenset({"cond", "while_loop", "scan", "map_impl", "invoke_subgraph"})
_WRAPPERS_OF_ONE_OP = frozenset({"auto_functionalized", "auto_functionalized_v2", "with_effects"})


class OpInterceptor(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, checker: CrossChecker) -> None:
        super().__init__()
        self._checker = checker
        self._operators: dict[Any, Operator] = {}
        self._launches = LaunchWatcher(checker)
        self._closed = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Lets Dynamo trace under this mode. It would otherwise skip each frame that it meets, for good."""
        return True

    @contextmanager
    def on_this_thread(self) -> Iterator[None]:
        """Turns the mode on without the process-wide flag of `with mode:`, so threads may leave in any order.

        Autograd's threads take their modes from the thread that calls `backward`.
        """
        _push_mode(self)
        try:
            yield
        finally:
            _pop_mode()

    @contextmanager
    def on_all_threads(self) -> Iterator[None]:
        """Turns the mode on for this thread, and for those started inside the block."""

        def start(original: Callable[..., None], thread: threading.Thread) -> None:
            with self.on_this_thread():
                original(thread)

        try:
            with wrapped("threading:Thread._bootstrap_inner", start), self._launches.watching(), self.on_this_thread():
                yield
        finally:
            self._closed = True  # A thread that outlives the block keeps the mode on its stack.

    def run_graph(self, graph: Any, seen: Seen, inputs: list[Any]) -> Any:
        """Runs the graph node by node under this mode. Empties `inputs`, so that each is freed after its last use."""
        with self._launches.watching(), self.on_this_thread():
            return _NodeByNode(graph, seen).boxed_run(inputs)

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(map(torch._C._get_dispatch_mode, _TRACERS)):
            return op(*args, **kwargs)
        if is_higher_order(op):
            return self._run_higher_order(op, args, kwargs)
        operator = self._operators.get(op) or self._operators.setdefault(op, operator_of(op))
        call = OpCall(operator, args, kwargs)
        if self._closed or not call.has_data:
            return run_real(operator, args, kwargs)
        self._checker.origins.note_forward()
        if call.obstacle is Skip.SUBCLASS:
            # The subclass goes first, with this mode still on. The compiler too sees only the ops it then runs.
            self._checker.skip(Skip.SUBCLASS)
            return NotImplemented
        if operator.composite and not call.obstacle:
            # Autograd usually takes these apart before they get here, but not in inference mode.
            with self.on_this_thread():
                return run_composite(operator, args, kwargs)
        return self._checker.observe(call, partial(run_real, operator, args, kwargs))

    def _run_higher_order(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.name() in _WRAPPERS_OF_ONE_OP:
            with self.on_this_thread():
                return op.py_kernels[torch._C.DispatchKey.CompositeExplicitAutograd](*args, **kwargs)
        if op.name() not in LAUNCHES:
            self._checker.skip(Skip.HIGHER_ORDER)
        if op.name() in _CONTROL_FLOW:
            # These refuse to run under a mode, so it goes back on inside their bodies.
            args = tuple(self._body(arg) if isinstance(arg, torch.fx.GraphModule) else arg for arg in args)
        return op(*args, **kwargs)

    def _body(self, graph: Any) -> Callable[..., Any]:
        seen = current_stage()
        return lambda *inputs: self.run_graph(graph, seen, list(inputs))


class _NodeByNode(torch.fx.Interpreter):
    def __init__(self, graph: Any, seen: Seen) -> None:
        super().__init__(graph)
        self.extra_traceback = False  # The program must see its errors unchanged.
        self._seen = seen

    def run_node(self, node: Any) -> Any:
        with running_node(node.meta.get("stack_trace") or "", self._seen):
            return super().run_node(node)
