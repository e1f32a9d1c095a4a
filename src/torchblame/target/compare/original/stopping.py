"""How a rehearsal ends before it does what could not be undone."""

from collections.abc import Callable
from typing import Any, NoReturn


class Stopped(BaseException):
    """Passes the program's `except Exception`. Its text reads well after "it"."""


Stop = Callable[[str], NoReturn]


class Withheld:
    """Stands in for what cannot be copied, and stops the rehearsal at any use."""

    __slots__ = ("_reason", "_stop")

    def __init__(self, stop: Stop, reason: str) -> None:
        object.__setattr__(self, "_stop", stop)
        object.__setattr__(self, "_reason", reason)

    def __getattribute__(self, name: str) -> Any:
        _used(self)


def _used(self: Withheld, *args: Any, **kwargs: Any) -> NoReturn:
    stop: Stop = object.__getattribute__(self, "_stop")
    stop(object.__getattribute__(self, "_reason"))


_OPERATORS = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
for _name in (
    *("setattr", "delattr", "call", "iter", "next", "len", "bool", "contains", "getitem", "setitem", "delitem"),
    *("enter", "exit", "str", "repr", "format", "int", "float", "index", "neg", "instancecheck", "subclasscheck"),
    *("eq", "ne", "lt", "le", "gt", "ge", *_OPERATORS, *(f"r{each}" for each in _OPERATORS)),
):
    setattr(Withheld, f"__{_name}__", _used)
