"""Replaces pieces of torch for a while, after checking that they are what we expect."""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, ParamSpec

_P = ParamSpec("_P")
Patch = AbstractContextManager[None]


class UnavailableError(Exception):
    """The installed torch lacks something that a hook needs."""


def resolve(path: str) -> Any:
    """Returns the object at `package.module:Class.attribute`."""
    module, _, attributes = path.partition(":")
    try:
        return functools.reduce(getattr, filter(None, attributes.split(".")), importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        raise UnavailableError(f"this torch has no {path.replace(':', '.')}") from error


def _holder(path: str) -> tuple[Any, str]:
    resolve(path)  # Raises if the attribute itself is missing.
    module, _, attributes = path.partition(":")
    parents, _, name = attributes.rpartition(".")
    return resolve(f"{module}:{parents}"), name


@contextmanager
def replaced(path: str, value: object) -> Iterator[None]:
    """Puts `value` at `path`, and afterwards restores exactly what was there, unless another has taken its place."""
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


def patches(generate: Callable[_P, Iterator[Patch]]) -> Callable[_P, Patch]:
    """Turns a generator of patches into one context manager, which applies them in order and undoes them in reverse."""

    @functools.wraps(generate)
    def apply(*args: _P.args, **kwargs: _P.kwargs) -> Iterator[None]:
        with ExitStack() as stack:
            for patch in generate(*args, **kwargs):
                stack.enter_context(patch)
            yield

    return contextmanager(apply)


@contextmanager
def assigned(holder: object, /, **values: object) -> Iterator[None]:
    """Sets these attributes of `holder` for the length of the block."""
    before = {name: getattr(holder, name) for name in values}
    for name, value in values.items():
        setattr(holder, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(holder, name, value)


@patches
def compiling_in_process() -> Iterator[Patch]:
    """Makes Inductor compile in this process, since a subprocess would not see the hooks."""
    module = "torch._inductor.compile_fx"
    yield replaced(f"{module}:fx_compile_mode", resolve(f"{module}:FxCompileMode.NORMAL"))
    yield replaced(f"{module}:fx_compile_async", False)
    yield replaced(f"{module}:fx_compile_progressive", False)
