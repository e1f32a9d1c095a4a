"""Calls the real kernel from inside a dispatch mode, in the state it would have met without the mode.

While a mode runs, torch switches off every dispatch key above it. A kernel that calls other ops would then ignore
conjugate views and autocast, and compute something else than it does in plain eager.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet

from torchblame.target.crossref.fakes.operators import Operator, has_kernel


def _keys(*keys: Any) -> Any:
    return reduce(lambda left, right: left | right, map(DispatchKeySet, keys))


_LAZY_VALUES = _keys(DispatchKey.Conjugate, DispatchKey.Negative, DispatchKey.ZeroTensor)
_AUTOGRAD = _keys(DispatchKey.AutogradFunctionality, DispatchKey.AutogradOther, DispatchKey.AutogradNestedTensor)
_AUTOCAST_KEYS = [key for name, key in DispatchKey.__members__.items() if name.startswith("Autocast")]
_AUTOGRAD_KEYS = ("Autograd", "AutogradCPU", "AutogradCUDA")


def run_real(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # A built-in op may have been called by another op's autocast kernel, so its state at entry says too little.
    with _excluding(_as_at_entry(operator) if operator.custom else _with_lazy_values()):
        return operator.overload(*args, **kwargs)


def run_composite(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls the kernel that spells the op out in other ops, so that the active mode sees those."""
    with _excluding(_as_at_entry(operator)):
        return operator.overload._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def called_under_autocast() -> bool:
    excluded = _excluded_at_entry()
    return not all(map(excluded.has, _AUTOCAST_KEYS))


def _with_lazy_values() -> Any:
    return torch._C._dispatch_tls_local_exclude_set() - _LAZY_VALUES


def _as_at_entry(operator: Operator) -> Any:
    """Returns the keys that were off when the op was called, and those whose kernels have run for it since."""
    if torch._C._are_functorch_transforms_active():
        return _with_lazy_values()
    excluded = _excluded_at_entry()
    for key in (*_AUTOCAST_KEYS, DispatchKey.ADInplaceOrView):
        if not excluded.has(key) and has_kernel(operator.overload, key):
            excluded = excluded.add(key)
    if any(has_kernel(operator.overload, key) for key in _AUTOGRAD_KEYS):
        excluded = excluded | _AUTOGRAD
    return excluded


def _excluded_at_entry() -> Any:
    with torch.overrides.enable_reentrant_dispatch():
        return torch._C._dispatch_tls_local_exclude_set()


def _excluding(keys: Any) -> Any:
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), keys)


@contextmanager
def default_dispatch() -> Iterator[None]:
    """Dispatches as in a new thread: no autocast, no function transform, no inference mode. Grad mode is kept."""
    grad_enabled = torch.is_grad_enabled()
    included = _keys(DispatchKey.BackendSelect, DispatchKey.ADInplaceOrView)
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(grad_enabled),
        torch._C._ForceDispatchKeyGuard(included, _keys(*_AUTOCAST_KEYS)),
    ):
        yield
