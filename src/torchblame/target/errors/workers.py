"""Rebuilds an error that a compile worker raised, of which only the printed traceback reaches this process."""

import builtins
import re
import sys
from types import TracebackType

_OPENING = "Traceback (most recent call last):\n"
_LINK = re.compile(r"\n\n(The above exception was the direct cause|During handling of the above exception).*:\n\n")
_FRAME = re.compile(r'^  File "(.*)", line (\d+), in (.*)$', re.MULTILINE)
_ERROR = re.compile(r"^([^\W\d][\w.<>]*)(?:: (.*)|$)", re.MULTILINE | re.DOTALL)


def from_worker(error: BaseException) -> BaseException | None:
    """Returns a stand-in with the type name, message, frames and causes of the worker's error, if this is one."""
    if type(error).__name__ == "SubprocException":
        printed = str(getattr(error, "details", ""))
    elif type(error.__cause__).__name__ == "_RemoteTraceback":  # From a pool of the standard library's.
        printed = str(error.__cause__).strip().removeprefix('"""').removesuffix('"""')
    else:
        return None
    first, *rest = _LINK.split(printed.strip())
    found = _rebuilt(first)
    for link, text in zip(rest[::2], rest[1::2], strict=True):
        earlier, found = found, _rebuilt(text)
        if found is not None:
            found.__context__, found.__cause__ = earlier, earlier if "cause" in link else None
    return found


def _rebuilt(printed: str) -> BaseException | None:
    printed = printed.removeprefix(_OPENING)
    if (last := _ERROR.search(printed)) is None:
        return None
    module, _, name = last[1].rpartition(".")
    base = getattr(builtins, name, None)
    is_plain = not module and isinstance(base, type) and issubclass(base, Exception) and "Group" not in name
    members = {"__module__": module or "builtins", "__init__": lambda _: None, "__str__": lambda _: last[2] or ""}
    error: BaseException = type(name, (base if base and is_plain else Exception,), members)()
    for file, line, function in reversed(_FRAME.findall(printed[: last.start()])):
        code = compile("here()", file, "eval").replace(co_name=function)
        error.__traceback__ = TracebackType(error.__traceback__, eval(code, {"here": sys._getframe}), -1, int(line))
    return error
