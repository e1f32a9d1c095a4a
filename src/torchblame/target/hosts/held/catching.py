"""Reads the source to see whether the program is ready for an error that is about to be raised."""

import ast
import functools
import linecache
import re
import traceback
from enum import Enum, auto
from types import CodeType, FrameType

from torchblame.model.source import Owner, owner

_FORK_SERVER = "torchblame.target.hosts.forkserver"
_EXITS = ("exit", "_exit", "quit", "abort")
_EXPECTING = re.compile("raises|suppress", re.IGNORECASE)


class Fate(Enum):
    """What will become of an error."""

    FATAL = auto()
    MAY_BE_CAUGHT = auto()
    """By a `try` or a `with` in the user's own code."""
    CONTROL_FLOW = auto()
    """A library waits for just this class, as checkpointing does to end a recomputation early."""


def fate_of(error: Exception, frame: FrameType | None) -> Fate:
    """Returns what will become of an error raised in this frame. A library's catch-all is taken to re-raise it."""
    for each, line in traceback.walk_stack(frame):
        if each.f_globals.get("__name__") == _FORK_SERVER:  # Above it are the frames of whoever made the fork.
            break
        whose, code = owner(each.f_code.co_filename), each.f_code
        if whose is Owner.USER:
            if any(_swallows(block, error, each) for block in _blocks_around(code, line)):
                return Fate.MAY_BE_CAUGHT
            if code.co_name == "<module>" and each.f_globals.get("__name__") == "__main__":
                break
        elif _catches_by_name(code, line, type(error)):
            return Fate.CONTROL_FLOW
    return Fate.FATAL


def _catches_by_name(code: CodeType, line: int, kind: type) -> bool:
    if kind.__module__ == "builtins" or kind.__name__ not in code.co_names:
        return False
    handlers = (each for block in _blocks_around(code, line) if isinstance(block, ast.Try) for each in block.handlers)
    named = (each for each in handlers if each.type and kind.__name__ in re.findall(r"\w+", ast.unparse(each.type)))
    return any(not any(isinstance(node, ast.Raise) for node in ast.walk(each)) for each in named)


def _blocks_around(code: CodeType, line: int) -> list[ast.Try | ast.With]:
    """Returns the `try` and `with` blocks of this very function whose body holds the line."""
    own = (each for each in _blocks_in(code.co_filename) if each.lineno >= code.co_firstlineno)
    return [each for each in own if each.lineno <= line <= (each.body[-1].end_lineno or 0)]


@functools.lru_cache(maxsize=32)
def _blocks_in(file: str) -> list[ast.Try | ast.With]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # It has been edited since it was started.
        return []
    return [node for node in ast.walk(tree) if isinstance(node, (ast.Try, ast.With))]


def _swallows(block: ast.Try | ast.With, error: Exception, frame: FrameType) -> bool:
    if isinstance(block, ast.With):
        return any(_EXPECTING.search(_called(item.context_expr)) for item in block.items)
    handler = next((each for each in block.handlers if _matches(each.type, error, frame)), None)
    return handler is not None and not _ends_the_program(handler.body[-1])


def _matches(kinds: ast.expr | None, error: Exception, frame: FrameType) -> bool:
    """Whether an `except` clause catches the error. One whose classes cannot be looked up is taken to."""
    if isinstance(kinds, ast.Tuple):
        return any(_matches(each, error, frame) for each in kinds.elts)
    first, *rest = ast.unparse(kinds).split(".") if kinds else ["BaseException"]
    found = (frame.f_builtins | frame.f_globals).get(first)
    for name in rest:
        found = getattr(found, name, None)
    return not isinstance(found, type) or isinstance(error, found)


def _ends_the_program(last: ast.stmt) -> bool:
    return isinstance(last, ast.Raise) or (isinstance(last, ast.Expr) and _called(last.value) in _EXITS)


def _called(expression: ast.expr) -> str:
    return ast.unparse(expression.func).rpartition(".")[2] if isinstance(expression, ast.Call) else ""
