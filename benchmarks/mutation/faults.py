"""Puts a change into a lowering, a decomposition or a pass of the installed torch, for the rest of the process."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._guards import detect_fake_mode
from torch._inductor import config, decomposition, lowering
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.fx_passes import joint_graph, post_grad
from torch._inductor.virtualized import V
from torch.fx import Graph, Node, map_arg
from torch.utils._python_dispatch import TorchDispatchMode

from .changes import Call, Change, changed, changes_of

SITES = ("lowering", "decomposition", "pass")
PASSES = ("constant_fold_uniform_value", "remove_assert_ops", "Simplify")
"""One of torch's joint passes, one of its post-grad passes, and one that is plugged in as a user's would be."""


class Fault(NamedTuple):
    site: str
    name: str
    """With `site`, the guilty decision: the op that is lowered or decomposed, or the pass."""
    op: str
    """The call that is changed. In a decomposition, it is one of those that the decomposition makes."""
    signature: str
    """Only calls with this signature are changed. If it is empty, all are."""
    change: Change

    def __str__(self) -> str:
        place = f"only on {self.signature}" if self.signature else "everywhere"
        return f"{self.site} {self.name}: in {self.op}, {self.change} ({place})"


Choose = Callable[[str, str, Call, str], Change | None]
"""Is told a site, its name, a call there and its signature, and returns the change to make, if any."""


def inject(fault: Fault) -> None:
    def choose(site: str, name: str, call: Call, signature: str) -> Change | None:
        is_meant = str(call.op) == fault.op and fault.signature in ("", signature)
        return fault.change if is_meant and fault.change in changes_of(call) else None

    _intercept(choose, lambda site, name: (site, name) == (fault.site, fault.name))


def survey() -> set[Fault]:
    """Returns a set, to which compiles from now on add every fault that could be injected into them."""
    possible: set[Fault] = set()

    def choose(site: str, name: str, call: Call, signature: str) -> None:
        possible.update(Fault(site, name, str(call.op), signature, change) for change in changes_of(call))

    _intercept(choose, lambda site, name: True)
    return possible


def _intercept(choose: Choose, is_wanted: Callable[[str, str], bool]) -> None:
    for op, own in list(lowering.lowerings.items()):
        if _is_op(op) and is_wanted("lowering", str(op)) and not getattr(own, "_is_fallback_handler", False):
            lowering.lowerings[op] = _lowering(op, own, choose)
    for op, own in list(decomposition.decompositions.items()):
        if _is_op(op) and is_wanted("decomposition", str(op)):
            decomposition.decompositions[op] = _decomposition(op, own, choose)
    decomposition.fast_random_decomps.cache_clear()
    for module, name in zip((joint_graph, post_grad), PASSES, strict=False):
        if is_wanted("pass", name):
            setattr(module, name, _pass(name, getattr(module, name), choose))
    if is_wanted("pass", Simplify.__name__):
        config.post_grad_custom_post_pass = Simplify(choose)


def _lowering(op: Any, own: Callable[..., Any], choose: Choose) -> Callable[..., Any]:
    def emit(other: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (own if other is op else lowering.lowerings[other])(*args, **kwargs)

    @functools.wraps(own)
    def lower(*args: Any, **kwargs: Any) -> Any:
        node = V.graph.current_node
        if node is not None and node.target is op:  # Otherwise another op's lowering is borrowing this one.
            call = _call_of(node)
            if change := choose("lowering", str(op), call, f"{_direction(node.graph)} {call.signature}"):
                return changed(change, call, emit, args, kwargs)
        return own(*args, **kwargs)

    return lower


def _decomposition(op: Any, own: Callable[..., Any], choose: Choose) -> Callable[..., Any]:
    class Changing(TorchDispatchMode):
        def __torch_dispatch__(self, inner: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            call = Call(inner, args, kwargs or {}, inner(*args, **(kwargs or {})))
            if change := choose("decomposition", str(op), call, call.signature):
                return changed(change, call, lambda other, /, *a, **k: other(*a, **k), args, call.kwargs)
            return call.result

    def decompose(*args: Any, **kwargs: Any) -> Any:
        with Changing():
            return own(*args, **kwargs)

    return decompose


def _pass(name: str, own: Callable[..., Any], choose: Choose) -> Callable[..., Any]:
    def run(subject: Any) -> None:
        own(subject)
        if isinstance(subject, Graph):
            _rewrite(subject, name, _direction(subject), choose)
        else:
            _rewrite(subject.graph, name, "joint", choose)
            subject.recompile()

    return run


class Simplify(CustomGraphPass):
    def __init__(self, choose: Choose) -> None:
        self._choose = choose

    def __call__(self, graph: Graph) -> None:
        _rewrite(graph, type(self).__name__, _direction(graph), self._choose)

    def uuid(self) -> str:
        return type(self).__name__


def _rewrite(graph: Graph, name: str, direction: str, choose: Choose) -> None:
    fake_mode = detect_fake_mode([node.meta.get("val") for node in graph.nodes])

    def emit(origin: Node, op: Any, /, *args: Any, **kwargs: Any) -> Node:
        with graph.inserting_before(origin), fake_mode:
            made = graph.call_function(op, args, kwargs)
            made.meta = origin.meta | {"val": op(*_examples(args), **_examples(kwargs))}
        return made

    for node in [node for node in graph.nodes if _is_op(node.target)]:
        call = _call_of(node)
        if change := choose("pass", name, call, f"{direction} {call.signature}"):
            node.replace_all_uses_with(changed(change, call, functools.partial(emit, node), node.args, node.kwargs))
            graph.erase_node(node)


def _is_op(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def _examples(arguments: Any) -> Any:
    return map_arg(arguments, lambda node: node.meta.get("val"))


def _call_of(node: Node) -> Call:
    return Call(node.target, _examples(node.args), dict(_examples(node.kwargs)), node.meta.get("val"))


def _direction(graph: Graph) -> str:
    is_backward = any(node.name.startswith("tangents") for node in graph.find_nodes(op="placeholder"))
    return "backward" if is_backward else "forward"
