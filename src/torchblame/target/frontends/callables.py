"""Sees each function or module that the script hands to torch.compile, and what it gets back."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from torchblame.target.decisions.switchboard import inside_higher_order_op
from torchblame.target.patching import Patch, resolve, wrapped

Wrap = Callable[[Any, Callable[..., Any], str], Callable[..., Any]]
"""Is given the original, its compiled form and a name, and returns what the script is to call."""


def wrapping(wrap: Wrap) -> Patch:
    compiling, busy = resolve("torch._dynamo.eval_frame:OptimizeContext"), threading.local()

    def apply(original: Callable[..., Any], context: Any, target: Any) -> Any:
        is_torchs = isinstance(target, (type, torch.fx.GraphModule)) or inside_higher_order_op()
        if not isinstance(context, compiling) or is_torchs or getattr(busy, "now", False):
            return original(context, target)
        busy.now = True  # For a module, torch comes back here with one of its methods.
        try:
            compiled = original(context, target)
        finally:
            busy.now = False
        if not isinstance(target, torch.nn.Module):
            name = getattr(target, "__qualname__", type(target).__name__)
            return wrap(target, compiled, name.rpartition("<locals>.")[2])
        compiled.forward = wrap(target, compiled.forward, type(target).__name__)
        return compiled

    return wrapped("torch._dynamo.eval_frame:_TorchDynamoContext.__call__", apply, takes=("self", "fn"))
