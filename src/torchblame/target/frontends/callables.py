"""Sees each function or module that the script hands to torch.compile, and what it gets back."""

import functools
import threading
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from torchblame.target.decisions.switchboard import is_dynamo_borrowed
from torchblame.target.patching import Patch, resolve, wrapped

Wrap = Callable[[Any, Callable[..., Any], str], Callable[..., Any]]
"""Is given the original, its compiled form and a name, and returns what the script is to call."""
_APPLY = "torch._dynamo.eval_frame:_TorchDynamoContext.__call__"


def wrapping(wrap: Wrap) -> Patch:
    compiling, busy = resolve("torch._dynamo.eval_frame:OptimizeContext"), threading.local()

    def apply(original: Callable[..., Any], context: Any, target: Any) -> Any:
        is_torchs = isinstance(target, (type, torch.fx.GraphModule)) or is_dynamo_borrowed()
        if not isinstance(context, compiling) or is_torchs or getattr(busy, "now", False):
            return original(context, target)
        busy.now = True  # For a module, torch comes back here with one of its methods.
        try:
            compiled = original(context, target)
        finally:
            busy.now = False
        if not isinstance(target, torch.nn.Module):
            return wrap(target, compiled, _name(target))
        compiled.forward = wrap(target, compiled.forward, type(target).__name__)
        return compiled

    return wrapped(_APPLY, apply, takes=("self", "fn"))


def wrapping_functions(wrap: Wrap) -> Patch:
    """Wraps only what is a function, as which a module comes here too. The wrapper passes for torch's own."""
    compiling = resolve("torch._dynamo.eval_frame:OptimizeContext")

    def apply(original: Callable[..., Any], context: Any, target: Any) -> Any:
        compiled = original(context, target)
        is_theirs = isinstance(context, compiling) and not (context.export or is_dynamo_borrowed())
        if not (is_theirs and isinstance(compiled, FunctionType)):
            return compiled
        named = called_by(compiled._torchdynamo_orig_callable)  # type: ignore[attr-defined]
        if isinstance(named, torch.fx.GraphModule):
            return compiled
        wrapper: Any = wrap(compiled._torchdynamo_orig_callable, compiled, _name(named))  # type: ignore[attr-defined]
        functools.update_wrapper(wrapper, compiled)
        vars(wrapper).update(vars(compiled), _torchdynamo_wrapper_id=id(wrapper))
        return wrapper

    return wrapped(_APPLY, apply, takes=("self", "fn"))


def called_by(function: Any) -> Any:
    """Returns the module, if the function is only torch's way to call one."""
    inner = getattr(function, "__wrapped__", function)
    if getattr(inner, "__name__", "") in ("_wrapped_call_impl", "_call_impl", "call_wrapped"):
        return getattr(inner, "__self__", function)
    return inner if isinstance(inner, torch.nn.Module) else function


def _name(target: Any) -> str:
    name = type(target).__name__ if isinstance(target, torch.nn.Module) else getattr(target, "__qualname__", None)
    return (name or type(target).__name__).rpartition("<locals>.")[2]
