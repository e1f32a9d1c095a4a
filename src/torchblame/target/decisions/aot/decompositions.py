"""One application of a decomposition. Off: the op stays whole, and runs its ATen kernel.

A decomposition is either an entry in the backend's table, or a Python kernel that the Python dispatcher uses in
place of the C++ one. Some ops have both, so both go by one id.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._pytree import tree_leaves

from torchblame.model.decisions.decision import Decision, decision_id
from torchblame.model.decisions.kinds import Kind
from torchblame.model.protocol.events import Traced
from torchblame.target.decisions.aot.body_lines import running_in_a_body
from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.patching import assigned, resolve, wrapped

_PROXY_TENSOR = "torch.fx.experimental.proxy_tensor"
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_ABOVE_AUTOGRAD = {_COMPOSITE, *(key for name, key in _COMPOSITE.__members__.items() if name.startswith("Autograd"))}


class _TracingState(threading.local):
    active: bool = False
    """Whether AOTAutograd is tracing. The pattern matcher traces with the same table, and makes no decisions."""
    graph: Any = None
    enclosing: tuple[tuple[Any, Decision], ...] = ()
    left_whole: Any = None
    """The op whose C++ kernel is running in place of its Python one."""


@contextmanager
def hook(board: Switchboard) -> Iterator[None]:
    tracing = _TracingState()

    def apply(op: Any, decompose: Callable[[], Any], leave: Callable[[], Any], is_python_kernel: bool = False) -> Any:
        whole = _identify(board, tracing, op, is_python_kernel)
        trace = running_in_a_body(board.graph) if board.graph else None
        decision = _identify(board, tracing, op, is_python_kernel, trace) if trace else whole
        if decision is None:
            return decompose()
        known = board.has_met(decision.id)
        # An op in a body also goes by the name of the call that holds it.
        if not board.decide(decision, *([whole.id] if whole and trace else [])):
            return leave()
        with assigned(tracing, enclosing=(*tracing.enclosing, (op, decision))):
            result = decompose()
        if result is NotImplemented and not known:
            board.withdraw(decision)
        return result

    def create_graph(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if board.graph is None or tracing.active:
            return original(*args, **kwargs)
        with assigned(tracing, active=True, graph=None):
            gm = original(*args, **kwargs)
        board.graph.learn_anchors(gm.graph.nodes)
        return gm

    def from_table(original: Callable[..., Any], mode: Any, op: Any, *args: Any) -> Any:
        if tracing.active and tracing.graph is None:
            tracing.graph = mode.tracer.graph
        if not tracing.active or op not in _table(mode):
            return original(mode, op, *args)
        return apply(op, lambda: original(mode, op, *args), lambda: NotImplemented)

    def python_kernel(op: Any, key: Any, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Fake tensors run these kernels too, only to work out shapes.
        if board.graph is None or not any(isinstance(x, FunctionalTensor) for x in tree_leaves((args, kwargs))):
            return kernel(*args, **kwargs)
        if tracing.left_whole is op:  # Export asks again, below autograd.
            return NotImplemented

        def leave() -> Any:
            with assigned(tracing, left_whole=op):
                return op._op_dk(key, *args, **kwargs)

        return apply(op, lambda: kernel(*args, **kwargs), leave, is_python_kernel=True)

    def make_fallback(original: Callable[..., Any], op: Any, *args: Any, **kwargs: Any) -> Any:
        # Inductor refuses to fall back for an op that it expected never to see.
        if board.touches(Kind.DECOMPOSITION):
            kwargs |= {"override_decomp": True, "warn": False}
            stack.callback(resolve("torch._inductor.lowering:lowerings").pop, op, None)
        return original(op, *args, **kwargs)

    def create_state(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if board.graph is not None:
            board.emit(Traced())
        return original(*args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(wrapped("torch._functorch.aot_autograd:create_aot_state", create_state))
        stack.enter_context(wrapped("torch._functorch._aot_autograd.graph_capture:_create_graph", create_graph))
        stack.enter_context(wrapped(f"{_PROXY_TENSOR}:maybe_handle_decomp", from_table, takes=("proxy_mode", "op")))
        stack.enter_context(wrapped("torch._inductor.graph:make_fallback", make_fallback, takes=("op",)))
        for op, key, native in _python_kernels():
            kernel = op.py_kernels[key]
            stack.callback(_set_kernel, op, key, kernel)
            _set_kernel(op, key, functools.partial(python_kernel, op, native, kernel))
        yield


def _table(mode: Any) -> Any:
    table = getattr(mode, "decomposition_table", None)
    return resolve(f"{_PROXY_TENSOR}:CURRENT_DECOMPOSITION_TABLE") if table is None else table


def _identify(
    board: Switchboard, tracing: _TracingState, op: Any, is_python_kernel: bool, trace: str | None = None
) -> Decision | None:
    """Returns the decision to decompose an op, or None if AOTAutograd added the op or is already decomposing it.

    `trace` is the stack trace of the op in a body that it comes from.
    """
    graph = board.graph
    if graph is None or (tracing.enclosing and tracing.enclosing[-1][0] is op):
        return None
    if (autograd_node := torch._C._current_autograd_node()) is not None and autograd_node is not graph.outer_node:
        number = autograd_node._sequence_nr()
        if number not in graph.anchors and tracing.graph is not None:
            graph.learn_anchors(tracing.graph.nodes)
        direction, anchor = "backward", graph.anchors.get(number, autograd_node.name())
    else:
        direction, anchor = "forward", graph.anchor(torch.fx.traceback.get_current_meta())
    source = graph.sources({"stack_trace": trace}) if trace else graph.op_sources.get(anchor or "", ())
    anchor = f"line{source[0].line}" if trace and source else anchor
    if anchor is None:
        return None
    how = "by a Python kernel that tracing uses in place of the C++ one" if is_python_kernel else ""
    outer = [str(enclosing) for enclosing, _ in tracing.enclosing]
    return Decision(
        Kind.DECOMPOSITION,
        decision_id(Kind.DECOMPOSITION, graph.id, direction, anchor, ">".join([*outer, str(op)])),
        str(op),
        (str(op), *reversed(outer)),
        source,
        graph.name,
        direction,
        ", ".join(filter(None, [graph.inside.get(trace or ""), how])),
        is_python_kernel=is_python_kernel,
        parent=tracing.enclosing[-1][1].id if outer else None,
    )


def _python_kernels() -> Iterator[tuple[Any, Any, Any]]:
    """Yields each op and dispatch key with a Python kernel above autograd, and the key of the C++ kernel it hides."""
    has_native = torch._C._dispatch_has_kernel_for_dispatch_key
    for namespace in list(torch.ops):
        for packet in list(vars(getattr(torch.ops, namespace)).values()):
            overloads = vars(packet).values() if isinstance(packet, torch._ops.OpOverloadPacket) else ()
            for op in [op for op in overloads if isinstance(op, torch._ops.OpOverload)]:
                for key in [key for key in op.py_kernels if key in _ABOVE_AUTOGRAD]:
                    if not torch._C._dispatch_has_kernel(op.name()):
                        continue
                    candidates = (key, torch._C.DispatchKey.Autograd, _COMPOSITE)
                    native = next((k for k in candidates if has_native(op.name(), k)), None)
                    if native is not None:
                        yield op, key, native


def _set_kernel(op: Any, key: Any, kernel: Callable[..., Any]) -> None:
    op.py_kernels[key] = kernel
    op._dispatch_cache.clear()
