"""Finds the op from which on a module cannot be exported, where the error names none: `forward` is ended early."""

import functools
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from torchblame.target.failures import describe
from torchblame.target.frontends.export.recipes import Recipe, follow
from torchblame.target.frontends.export.sites import Divergence, site_in
from torchblame.target.patching import resolve

_PATIENCE = 120.0


class _Enough(BaseException):
    """The module's own `except Exception` must not catch it."""


class _Cut(TorchFunctionMode):
    def __init__(self, most: int | None) -> None:
        super().__init__()
        self._most = most
        self.calls: list[Divergence] = []
        self.results: list[Any] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        made = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        if func.__name__ != "__get__" and (made or func.__name__ == "__setitem__"):
            self.calls.append(Divergence((func.__name__,), site_in()))
            self.results += made
            if len(self.calls) == self._most:
                raise _Enough
        return result

    def around(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def shortened(*args: Any, **kwargs: Any) -> Any:
            self.calls, self.results = [], []
            modules = resolve("torch.fx.experimental.proxy_tensor:get_proxy_mode")().tracer.module_stack
            depth = len(modules)
            try:
                with self:
                    return forward(*args, **kwargs)
            except _Enough:
                while len(modules) > depth:  # The tracer leaves a module only when that returns.
                    modules.popitem()
                return tuple(self.results)

        return shortened


def first_refused(recipe: Recipe, error: Exception) -> Divergence | None:
    """Returns the op up to which the recipe raises this error, and before which it raises none."""
    wanted, deadline = describe(error, compiling=True), time.monotonic() + _PATIENCE
    if recipe.given is not None:
        return None
    recipe = replace(recipe, options=recipe.options | {"strict": False})  # Dynamo would trace the cut itself.

    def fails(cut: _Cut) -> bool | None:
        try:
            with mock.patch.object(recipe.module, "forward", cut.around(recipe.module.forward)):
                follow(recipe, is_anew=True)
        except Exception as raised:
            return describe(raised, compiling=True).same_as(wanted) or None
        return False

    if not fails(whole := _Cut(None)):
        return None
    passing, failing = 0, len(whole.calls) + 1
    while failing - passing > 1:
        middle = (passing + failing) // 2
        if time.monotonic() > deadline or (has_failed := fails(_Cut(middle))) is None:
            return None
        passing, failing = (passing, middle) if has_failed else (middle, failing)
    # With the first op it may be any op, since the error may be about the module or its inputs.
    return whole.calls[failing - 1] if 1 < failing <= len(whole.calls) else None
