"""Takes Python objects apart and builds them again, without running any code of the program's."""

import collections
import contextvars
import enum
import functools
import random
import re
import types
import weakref
from typing import Any, NamedTuple

import torch

from torchblame.target.compare.original.harmless import is_native

CONSTANTS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, torch.Size, torch.layout}
)
_IMMUTABLE = (
    *(enum.Enum, re.Pattern, contextvars.ContextVar, types.CodeType, types.GenericAlias, types.UnionType, slice),
    *(types.EllipsisType, types.NotImplementedType, types.MemberDescriptorType, types.GetSetDescriptorType),
    *(types.WrapperDescriptorType, types.MethodDescriptorType, type(collections.namedtuple("Pair", "a").a)),  # type: ignore[attr-defined]
    *(torch.memory_format, torch.finfo, torch.iinfo, torch._ops.OperatorBase, torch._ops.OpOverloadPacket),
)
_BASES = (
    *(collections.OrderedDict, collections.defaultdict, dict, list, tuple, set, frozenset, collections.deque),
    *(types.SimpleNamespace, random.Random, object),
)
_MOST_ITEMS = 20_000


class Contents(NamedTuple):
    items: list[Any]
    """What it holds as a container. A dict gives each key and then its value, and a generator its state."""
    attributes: dict[str, Any]


def is_immutable(value: Any) -> bool:
    kind = type(value)
    if kind in CONSTANTS or kind is object or issubclass(kind, _IMMUTABLE):
        return True
    if kind.__module__ == "numpy":
        return any(each.__name__ in ("number", "bool", "bool_", "ufunc") for each in kind.__mro__)
    return kind.__module__ == "typing" or type(vars(kind).get("__entries")) is dict  # An enum of pybind11.


def is_enum_with_state(value: Any) -> bool:
    """Whether this is an enum, or one of its members, through which something could be changed. They have no copies."""
    kind = value if issubclass(type(value), type) else type(value)
    if not issubclass(kind, enum.Enum):
        return False
    held = (each for member in kind.__members__.values() for each in vars(member).values())
    return any(issubclass(type(each), (list, dict, set, collections.deque, torch.Tensor)) for each in held)


_known_bases: weakref.WeakKeyDictionary[type, Any] = weakref.WeakKeyDictionary()


def base_of(kind: type) -> Any:
    """Returns the container that instances of this class are built on, or `object`. None if they cannot be copied."""
    if kind not in _known_bases:
        base = next(each for each in kind.__mro__ if each in _BASES)
        added = [each for each in kind.__mro__ if each not in base.__mro__]
        is_opaque = any(is_native(each) and base is not tuple for each in added)
        _known_bases[kind] = None if is_opaque or any("__del__" in vars(each) for each in added) else base
    return _known_bases[kind]


def is_too_long(value: Any) -> bool:
    base = base_of(type(value))
    return hasattr(base, "__len__") and base.__len__(value) > _MOST_ITEMS


def contents(value: Any) -> Contents:
    """Returns what a tensor, or an object with a base, holds now."""
    if issubclass(type(value), torch.Tensor):
        return Contents([], vars(value) | ({"grad": value.grad} if value.is_leaf else {}))
    base, items = base_of(type(value)), []
    if issubclass(base, dict):
        items = [each for pair in list(base.items(value)) for each in pair]
    elif base is random.Random:
        items = [random.Random.getstate(value)]
    elif hasattr(base, "__iter__"):
        items = list(base.__iter__(value))
    attributes = dict(instance_dict(value))
    for name, slot in _slots(type(value)):
        try:
            attributes[name] = slot.__get__(value)
        except AttributeError:
            continue
    return Contents(items, attributes)


def instance_dict(value: Any) -> dict[str, Any]:
    return object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}


def _slots(kind: type) -> list[tuple[str, Any]]:
    declaring = (each for each in kind.__mro__ if "__slots__" in vars(each) or each is collections.defaultdict)
    return [pair for each in declaring for pair in vars(each).items() if type(pair[1]) is types.MemberDescriptorType]


def blank(value: Any, items: list[Any]) -> Any:
    """Returns a new object of the same class. Only a tuple or a frozen set is given the `items`."""
    kind, base = type(value), base_of(type(value))
    if base is tuple and kind is not tuple and is_native(kind):  # Such as the result of torch.max.
        return kind(items)
    made = base.__new__(kind, items) if base in (tuple, frozenset) else base.__new__(kind)
    if base is collections.deque:
        base.__init__(made, (), value.maxlen)
    return made


def fill(made: Any, held: Contents) -> None:
    base, slots = base_of(type(made)), dict(_slots(type(made)))
    for name, value in held.attributes.items():
        if name in slots:
            slots[name].__set__(made, value)
        else:
            instance_dict(made)[name] = value
    if issubclass(base, dict):
        for key, value in zip(held.items[::2], held.items[1::2], strict=True):
            base.__setitem__(made, key, value)
    elif base is random.Random:
        random.Random.setstate(made, held.items[0])
    elif base is set:
        set.update(made, held.items)
    elif hasattr(base, "extend"):
        base.extend(made, held.items)


def functions_in(descriptor: Any) -> list[Any] | None:
    """Returns the functions behind a property or the like. None for any other object."""
    kind = type(descriptor)
    if issubclass(kind, property):
        return [descriptor.fget, descriptor.fset, descriptor.fdel]
    if kind in (staticmethod, classmethod):
        return [descriptor.__func__]
    return [descriptor.func] if kind is functools.cached_property else None
