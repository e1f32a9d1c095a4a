"""The functions besides torch.compile through which a program uses the compiler.

A script may bind one by name, as in `from torch.export import export`, long before there are hooks. So each is replaced
once, by a door, and hooks attach to that door and not to torch's attribute.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum
from typing import Any

from torchblame.target.agent.imports import when_imported
from torchblame.target.patching import UnavailableError, wrapped

Around = Callable[..., Any]


class Door(str, Enum):
    EXPORT = "torch.export:export"
    SAVE = "torch.export:save"
    LOAD = "torch.export:load"
    MODULE = "torch.export.exported_program:ExportedProgram.module"
    UNFLATTEN = "torch.export:unflatten"
    DECOMPOSE = "torch.export.exported_program:ExportedProgram.run_decompositions"
    PACKAGE = "torch._inductor:aoti_compile_and_package"
    LOAD_PACKAGE = "torch._inductor.package:load_package"
    AOT_COMPILE = "torch._dynamo.aot_compile:aot_compile_fullgraph"
    SAVE_FUNCTION = "torch._dynamo.aot_compile:AOTCompiledFunction.save_compiled_function"
    SERIALIZE_FUNCTION = "torch._dynamo.aot_compile:AOTCompiledFunction.serialize"
    LOAD_FUNCTION = "torch._dynamo.aot_compile:AOTCompiledFunction.deserialize"
    COMPILE_FX = "torch._inductor.compile_fx:compile_fx"
    STANDALONE = "torch._inductor:standalone_compile"
    LOAD_ARTIFACT = "torch._inductor.standalone_compile:CompiledArtifact.load"


_hooks: dict[Door, list[Around]] = {door: [] for door in Door}
_open: set[Door] = set()
_greeters: list[Callable[[], None]] = []


def open_all(lifetime: ExitStack, greet: Callable[[], None]) -> None:
    """Opens each door once its module is imported. `greet` is called whenever the program comes to one."""

    def open_one(door: Door) -> None:
        with suppress(UnavailableError):
            lifetime.enter_context(_opened(door))

    _greeters.append(greet)
    lifetime.callback(_greeters.remove, greet)
    for door in set(Door) - _open:
        _open.add(door)
        lifetime.callback(_open.discard, door)
        when_imported(door.value.partition(":")[0], functools.partial(open_one, door))


@contextmanager
def hooked(door: Door, around: Around) -> Iterator[None]:
    """Sends calls through this door to `around(original, *args, **kwargs)`. The latest hook is the outermost."""
    with ExitStack() as stack:
        if door not in _open:
            stack.enter_context(_opened(door))
            _open.add(door)
            stack.callback(_open.discard, door)
        _hooks[door].append(around)
        stack.callback(_hooks[door].remove, around)
        yield


def _opened(door: Door) -> Any:
    def enter(original: Around, /, *args: Any, **kwargs: Any) -> Any:
        for greet in _greeters:
            greet()
        for around in _hooks[door]:
            original = functools.partial(around, original)
        return original(*args, **kwargs)

    return wrapped(door.value, enter)


def redirect(instance: Any, call: Around) -> Any:
    """Makes calls of this one object go to `call(original, *args, **kwargs)`. It keeps its attributes and its type."""
    kind = type(instance)

    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return call(functools.partial(kind.__call__, self), *args, **kwargs)

    instance.__class__ = type(kind.__name__, (kind,), {"__call__": __call__, "__module__": kind.__module__})
    return instance
