"""Replaces pieces of torch for a while, after checking that they are what we expect."""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class UnavailableError(Exception):
    """The installed torch lacks something that a hook needs."""


def resolve(path: str) -> Any:
    """The object at `package.module:Class.attribute`."""
    module, _, attributes = path.partition(":")
    try:
        return functools.reduce(getattr, filter(None, attributes.split(".")), importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        raise UnavailableError(f"this torch has no {path.replace(':', '.')}") from error


def _holder(path: str) -> tuple[Any, str]:
    module, _, attributes = path.partition(":")
    parents, _, name = attributes.rpartition(".")
    return resolve(f"{module}:{parents}"), name


@contextmanager
def replaced(path: str, value: object) -> Iterator[None]:
    """Puts `value` at `path`, and afterwards restores exactly what was there, unless another has taken its place."""
    resolve(path)
    holder, name = _holder(path)
    inherited = name not in vars(holder)
    found = inspect.getattr_static(holder, name)
    setattr(holder, name, value)
    try:
        yield
    finally:
        is_on_top = inspect.getattr_static(holder, name, None) is value
        if is_on_top and inherited:
            delattr(holder, name)
        elif is_on_top:
            setattr(holder, name, found)


@contextmanager
def wrapped(path: str, around: Callable[..., Any], *, takes: tuple[str, ...] = ()) -> Iterator[None]:
    """Sends calls of the function or method at `path` to `around(original, *args, **kwargs)`.

    `takes` names the leading parameters that `around` relies on.
    """
    resolve(path)
    found = inspect.getattr_static(*_holder(path))
    binding = type(found) if isinstance(found, (staticmethod, classmethod)) else None
    original = found.__func__ if binding else found
    leading = tuple(inspect.signature(original).parameters)[: len(takes)]
    if leading != takes:
        raise UnavailableError(f"{path.replace(':', '.')} takes {leading} in this torch, not {takes}")

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs) if in_force else original(*args, **kwargs)

    # A wrapper that was put on top of this one may outlast it, and go on calling it.
    in_force = True
    try:
        with replaced(path, binding(wrapper) if binding else wrapper):
            yield
    finally:
        in_force = False


@contextmanager
def compiling_in_process() -> Iterator[None]:
    """A compile in a subprocess would not see the hooks."""
    module = "torch._inductor.compile_fx"
    with (
        replaced(f"{module}:fx_compile_mode", resolve(f"{module}:FxCompileMode.NORMAL")),
        replaced(f"{module}:fx_compile_async", False),
        replaced(f"{module}:fx_compile_progressive", False),
    ):
        yield
