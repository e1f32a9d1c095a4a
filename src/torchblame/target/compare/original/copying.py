"""Copies of the program's objects, as they were just before one call."""

import contextvars
import functools
import logging
import random
import types
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torchblame.model.source import Owner
from torchblame.target.compare.copies.snapshots import is_plain
from torchblame.target.compare.original import harmless, objects, stand_ins
from torchblame.target.compare.original.objects import Contents
from torchblame.target.compare.original.stopping import Stop, Withheld
from torchblame.target.compare.original.tensors import Tensors

_MOST_OBJECTS = 200_000
_CACHED = type(functools.cache(id))


class Place(NamedTuple):
    """How an object was first reached."""

    parent: "Place | None"
    step: str

    def __str__(self) -> str:
        return f"{self.parent or ''}{self.step}".replace("._modules.", ".")


class Before:
    """What each object held before the call. It is read when first asked for, which the first rehearsal does."""

    def __init__(self) -> None:
        self.objects: dict[int, tuple[Any, Contents, Place]] = {}
        self.variables: dict[tuple[int, str], Any] = {}
        self.generators: dict[int, Any] = {}

    def contents(self, real: Any, place: Place) -> Contents:
        if id(real) not in self.objects:
            self.objects[id(real)] = real, objects.contents(real), place
        return self.objects[id(real)][1]


def steps_into(value: Any, items: list[Any]) -> list[str]:
    """Returns for each item how one would write the way to it."""
    if not issubclass(type(value), dict):
        return [f"[{index}]" for index in range(len(items))]
    steps = []
    for index, key in enumerate(items[::2]):
        entry = f".{key}" if type(key) is str else f"[{key!r}]" if type(key) in objects.CONSTANTS else f"[#{index}]"
        steps += [f" (key {index})", entry]
    return steps


class Copies:
    """Makes the copies for one rehearsal. Classes, functions and modules are not copied, but passed to `share`."""

    def __init__(self, before: Before, tensors: Tensors, stop: Stop, share: Callable[[Any], Any]) -> None:
        self._before, self._tensors, self._stop, self._share = before, tensors, stop, share
        self._made: dict[int, tuple[Any, Any]] = {}
        self.originals: dict[int, Any] = {}
        """By the id of a copy, the object that it stands for."""
        self.filled: list[tuple[Any, Any, Contents]] = []
        """Each object that can change, its copy, and what the copy held at first."""

    def of(self, real: Any, place: Place) -> Any:
        if type(real) in objects.CONSTANTS:
            return real
        if id(real) not in self._made:
            if len(self._made) > _MOST_OBJECTS:
                self._stop("can reach too many objects to copy")
            self._remember(real, self._copy(real, place))
        return self._made[id(real)][1]

    def _remember(self, real: Any, made: Any) -> None:
        self._made.setdefault(id(real), (real, made))
        self.originals.setdefault(id(made), real)

    def _withheld(self, real: Any) -> Withheld:
        return Withheld(self._stop, f"uses a {type(real).__name__} that cannot be copied")

    def _copy(self, real: Any, place: Place) -> Any:
        kind = type(real)
        if objects.is_enum_with_state(real):
            self._stop("can reach an enum whose members hold containers or tensors")
        if kind is contextvars.ContextVar:
            return self._context_variable(real, place)
        if objects.is_immutable(real) or real is torch.default_generator:
            return real
        if issubclass(kind, torch.Tensor):
            return self._tensor(real, place) if is_plain(real) and not real._is_zerotensor() else self._withheld(real)
        if issubclass(kind, (type, types.ModuleType)):
            return self._share(real)
        if (made := self._callable(real, place)) is not None:
            return made
        if kind is weakref.ref:
            target = real()
            return real if target is None else self._weak(self.of(target, place), real)
        if kind is torch.Generator:
            state = self._before.generators.setdefault(id(real), real.get_state())
            return torch.Generator(real.device).set_state(state)
        if issubclass(kind, logging.Logger):
            return stand_ins.SilentLogger(real.name, real)
        if objects.base_of(kind) is None or objects.is_too_long(real):
            return self._withheld(real)
        return self._object(real, place)

    def _context_variable(self, real: Any, place: Place) -> Any:
        try:
            now = [real.get()]
        except LookupError:
            now = []
        held = self._before.variables.setdefault((id(real), real.name), now)
        if not held:
            return contextvars.ContextVar(real.name)
        return contextvars.ContextVar(real.name, default=self.of(held[0], Place(place, ".get()")))  # noqa: B039

    def _weak(self, target: Any, real: Any) -> Any:
        return self._withheld(real) if type(target) is Withheld else weakref.ref(target)

    def _callable(self, real: Any, place: Place) -> Any:
        """Returns the stand-in for a function or a method of any kind, and None for anything else."""
        kind = type(real)
        if real is logging.getLogger:
            return stand_ins.silent_logger
        if kind is types.FunctionType:
            is_compiled = vars(real).get("_torchdynamo_wrapper_id") == id(real) and "get_compiler_config" in vars(real)
            return self.of(real._torchdynamo_orig_callable, place) if is_compiled else self._share(real)
        if kind is types.MethodType:
            return types.MethodType(self.of(real.__func__, place), self.of(real.__self__, place))
        if kind is functools.partial:
            parts = [self.of(part, place) for part in (real.func, real.args, real.keywords)]
            return functools.partial(parts[0], *parts[1], **parts[2])
        if issubclass(kind, types.BuiltinFunctionType):
            return self._native(real, place)
        if kind is _CACHED and (whom := harmless.whose(real.__module__)) is not Owner.USER:
            uncached = self.of(real.__wrapped__, place)
            if harmless.is_trusted(whom):
                return real
            is_python = type(real.__wrapped__) is types.FunctionType
            return stand_ins.reading_only(real, uncached, self._stop) if is_python else self._withheld(real)
        if (functions := objects.functions_in(real)) is not None:
            for function in functions:
                self.of(function, place)
            return real
        return None

    def _native(self, real: Any, place: Place) -> Any:
        if real is print or real is warnings.warn:
            return stand_ins.say_nothing
        holder = real.__self__
        is_bound = holder is not None and not real.__module__ and not issubclass(type(holder), (type, types.ModuleType))
        if is_bound:
            made = self.of(holder, place)
            return made if type(made) is Withheld else object.__getattribute__(made, real.__name__)
        return real if harmless.is_harmless(real) else Withheld(self._stop, f"calls {native_name(real)}")

    def _tensor(self, real: Any, place: Place) -> Any:
        made = self._tensors.for_(real)
        self._remember(real, made)
        attributes = self._inside(real, place).attributes
        if (grad := attributes.pop("grad", None)) is not None and grad.dtype is made.dtype:
            made.grad = grad  # A float64 run widens only what was used.
        vars(made).update(attributes | ({"_is_param": True} if type(real) is torch.nn.Parameter else {}))
        self.filled.append((real, made, objects.contents(made)))
        return made

    def _object(self, real: Any, place: Place) -> Any:
        kind = type(real)
        base = objects.base_of(kind)
        self._share(kind)
        if base in (set, frozenset) and not all(map(self._is_shared, self._before.contents(real, place).items)):
            return self._withheld(real)  # The order of a copy would be another.
        if base in (tuple, frozenset):
            held = self._inside(real, place)
            if not held.attributes and all_same(held.items, self._before.contents(real, place).items):
                return real
            made = objects.blank(real, held.items)
        else:
            self._remember(real, made := objects.blank(real, []))
            held = self._inside(real, place)
        objects.fill(made, held)
        if issubclass(kind, dict) and any(type(key) is Withheld for key in held.items[::2]):
            self._made[id(real)] = real, (withheld := self._withheld(real))  # No such key would be found in a copy.
            return withheld
        self.filled.append((real, made, objects.contents(made) if base is set else held))
        return made

    def _is_shared(self, real: Any) -> bool:
        return self.of(real, Place(None, "a member of a set")) is real

    def _inside(self, real: Any, place: Place) -> Contents:
        items, attributes = self._before.contents(real, place)
        if items and not issubclass(type(real), random.Random):
            steps = steps_into(real, items)
            items = [self.of(item, Place(place, step)) for item, step in zip(items, steps, strict=True)]
        return Contents(items, {name: self.of(each, Place(place, f".{name}")) for name, each in attributes.items()})


def all_same(these: list[Any], those: list[Any]) -> bool:
    return len(these) == len(those) and all(this is that for this, that in zip(these, those, strict=True))


def native_name(function: Any) -> str:
    module = function.__module__
    return f"{module}.{function.__name__}" if module not in (None, "builtins") else str(function.__qualname__)
