"""Runs one op eagerly in the middle of compiled code, behind a custom op that the compiler cannot look into.

A body cannot be split into compiled parts as a graph can, since its higher-order op takes it whole.
"""

import ast
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from torchblame.target.origins import op_name

_CALLS: dict[str, Callable[..., Any]] = {}
"""Each call by its text. Compiled code holds only that, so it means the same when it comes from a cache."""
_ARGUMENTS = "str call, Tensor[] tensors, SymInt[] sizes, str batching, ScalarType? autocast"


def can_hide(node: Node) -> bool:
    """Whether the node makes new tensors from tensors and sizes. A view or a write would lose its effect."""
    given = [each.meta.get("example_value") for each in node.all_input_nodes]
    made = tree_leaves(node.meta.get("example_value"))
    tensors = [each for each in given if not isinstance(each, (int, torch.SymInt))]
    # A local function, such as the one that hides a node, has no name that stands for it alone.
    is_named = node.op in ("call_function", "call_method") and "<" not in getattr(node.target, "__qualname__", "")
    if not is_named or not tensors or not all(map(_is_plain, (*tensors, *made))):
        return False
    return {each.untyped_storage()._cdata for each in made}.isdisjoint(
        each.untyped_storage()._cdata for each in tensors
    )


def hide(node: Node) -> None:
    """Makes the node call the custom op. Its graph must then be recompiled."""
    forward = _define()
    tensors = [each for each in node.all_input_nodes if _is_plain(each.meta["example_value"])]
    operands = [*tensors, *(each for each in node.all_input_nodes if each not in tensors)]
    slots = map_arg((node.args, node.kwargs), lambda each: _Slot(operands.index(each)))
    function = functools.partial(_call_method, node.target) if node.op == "call_method" else node.target
    call = f"{getattr(node.target, '__module__', '')}.{op_name(node)}{slots}"
    _CALLS[call] = functools.partial(_with_slots_filled, function, slots)
    is_single, count = isinstance(node.meta["example_value"], torch.Tensor), len(tensors)

    def eagerly(*values: Any) -> Any:
        device = values[0].device.type
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        results = forward(call, list(values[:count]), list(values[count:]), "", autocast)[count:]
        return results[0] if is_single else tuple(results)

    node.op, node.target, node.args, node.kwargs = "call_function", eagerly, tuple(operands), {}


class _Slot:
    def __init__(self, index: int) -> None:
        self.index = index

    def __repr__(self) -> str:
        return f"${self.index}"


def _is_plain(value: Any) -> bool:
    return isinstance(value, torch._subclasses.FakeTensor) and value.layout is torch.strided


def _call_method(name: Any, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(tensor, name)(*args, **kwargs)


def _with_slots_filled(function: Any, slots: Any, *values: Any) -> Any:
    args, kwargs = torch.fx.node.map_aggregate(slots, lambda x: values[x.index] if isinstance(x, _Slot) else x)
    return tuple(tree_leaves(function(*args, **kwargs)))


def _run(call: str, tensors: Sequence[Any], sizes: Sequence[Any], batching: str, autocast: Any) -> Any:
    """Makes the call. `batching` has the batch dimensions of the tensors for each vmap around it, innermost first."""
    function = _CALLS[call]
    for dims in ast.literal_eval(f"[{batching}]"):
        function = torch.vmap(function, in_dims=(*dims, *[None] * len(sizes)))
    with _transforms_back_on(), torch.autocast(tensors[0].device.type, autocast, enabled=autocast is not None):
        return function(*tensors, *sizes)


def _dense(tensors: Sequence[Any]) -> list[Any]:
    return [each.detach().clone(memory_format=torch.contiguous_format) for each in tensors]


def _forward(call: str, tensors: list[Any], *rest: Any) -> list[Any]:
    """Returns copies of the tensors, and then the results. The backward keeps the copies, and so no value of a body."""
    return _dense([*tensors, *_run(call, tensors, *rest)])


def _backward(gradients: list[Any], call: str, tensors: list[Any], *rest: Any) -> list[Any]:
    with _transforms_back_on(), torch.enable_grad():
        leaves = [each.detach().requires_grad_(_is_inexact(each)) for each in tensors]
        pairs = [(y, g) for y, g in zip(_run(call, leaves, *rest), gradients, strict=True) if y.requires_grad]
        if pairs:
            torch.autograd.backward(*zip(*pairs, strict=True))
    return _dense([torch.zeros_like(each) if each.grad is None else each.grad for each in leaves])


def _transforms_back_on() -> AbstractContextManager[None]:
    """Brings back autograd and vmap, which the dispatcher has turned off by the time that a kernel runs."""
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for name, key in torch._C.DispatchKey.__members__.items():
        if name.startswith(("AutogradFunctionality", "AutogradOther", "ADInplaceOrView", "FuncTorch")):
            excluded = excluded.remove(key)
    guard: AbstractContextManager[None]
    guard = torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)
    return guard


def _is_inexact(tensor: Any) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


@functools.cache
def _define() -> Any:
    define = functools.partial(torch.library.custom_op, mutates_args=())
    forward = define("torchblame::eagerly", _forward, schema=f"({_ARGUMENTS}) -> Tensor[]")
    backward = define("torchblame::eagerly_backward", _backward, schema=f"(Tensor[] grads, {_ARGUMENTS}) -> Tensor[]")
    forward.register_fake(_forward)
    backward.register_fake(lambda gradients, call, tensors, *rest: _dense(tensors))

    def keep(ctx: Any, inputs: tuple[Any, ...], output: list[Any]) -> None:
        ctx.call, tensors, *ctx.rest = inputs
        ctx.save_for_backward(*output[: len(tensors)])

    def differentiate(ctx: Any, gradients: list[Any]) -> tuple[Any, ...]:
        tensors = list(ctx.saved_tensors)
        found = backward(gradients[len(tensors) :], ctx.call, tensors, *ctx.rest)
        wanted = [each if needed else None for each, needed in zip(found, ctx.needs_input_grad[1], strict=True)]
        return None, wanted, None if ctx.rest[0] else [], None, None

    def batched(info: Any, dims: Any, call: str, tensors: Any, sizes: Any, batching: str, autocast: Any) -> Any:
        results = forward(call, tensors, sizes, f"{batching}{list(dims[1])},", autocast)
        return results, [*dims[1], *[0] * (len(results) - len(tensors))]

    forward.register_autograd(differentiate, setup_context=keep)
    forward.register_vmap(batched)
    return forward
