"""Inside the user's process: the statements that would make another process's torch like this one's."""

import ast
import linecache
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from torchblame.model.environment import as_statements, steering_variables
from torchblame.model.programs.program import Statement
from torchblame.model.programs.script import identifiers
from torchblame.model.source import Frame, Owner, owner
from torchblame.target.capture.slicing import slice_setup
from torchblame.target.ranks import rank_and_size


def setup_of(stack: tuple[Frame, ...], wanted: set[str], imports: Iterable[str] = ()) -> list[Statement]:
    """Returns imports of the user's modules that change torch, and then the script's own statements that do.

    `wanted` are names of the script's that must be defined, and `imports` modules that must be importable.
    """
    modules, cells = dict(_users_modules()), _cells()
    running = (os.path.abspath(file) for file, _ in reversed(stack))
    # Under a test runner, the outermost of the user's files stands for the script.
    script = modules.pop("__main__", None) or next((file for file in running if file in modules.values()), None)
    script = None if cells else script
    changing = [name for name, file in modules.items() if file != script and _sliced(file, (), set())]
    statements = [Statement(f"import {name}") for name in changing]
    statements += _sliced(script, stack, wanted) if script else _of_notebook(cells, stack, wanted)
    named = identifiers(*(statement.text for statement in statements), *imports)
    roots = {_root(name, file) for name, file in modules.items() if name.partition(".")[0] in named}
    paths = [Statement(f"sys.path.insert(0, {root!r})") for root in sorted(roots)]
    variables = map(Statement, as_statements(steering_variables()))
    return [*variables, *([Statement("import sys")] if paths else []), *paths, *statements]


def _users_modules() -> Iterator[tuple[str, str]]:
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if name == "__main__" and file is None:  # Python takes it away when the script ends, before the exit handlers.
            file = getattr(getattr(module, "__loader__", None), "path", None)
        is_own_name = name == "__main__" or getattr(module, "__dict__", {}).get("__name__") == name
        if isinstance(file, str) and file.endswith(".py") and is_own_name and owner(file) is Owner.USER:
            yield name, os.path.abspath(file)


def _sliced(file: str, stack: tuple[Frame, ...], wanted: set[str]) -> list[Statement]:
    running = {line for name, line in stack if os.path.abspath(name) == file}
    try:
        return slice_setup(file, _as_this_rank("".join(linecache.getlines(file))), running, wanted)
    except SyntaxError:  # It has been edited since it was started.
        return []


def _as_this_rank(text: str) -> str:
    """Replaces reads of the rank and world size by their values, since a replay has no process group."""
    if (place := rank_and_size()) is None:
        return text
    for function, value in zip(("get_rank", "get_world_size"), place, strict=True):
        text = re.sub(rf"(?<![\w.])(torch\.distributed|distributed|dist)\.{function}\(\)", str(value), text)
    for name in {"RANK", "LOCAL_RANK", "WORLD_SIZE"} & set(os.environ):
        read = rf"""os\.(environ\[["']{name}["']\]|(environ\.get|getenv)\(["']{name}["'][^()\n]*\))(?!\s*=[^=])"""
        text = re.sub(read, repr(os.environ[name]), text)
    return text


def _cells() -> list[str]:
    """Returns the cells that IPython has run so far, as Python. The last is still running."""
    history = vars(sys.modules["__main__"]).get("_ih") if "IPython" in sys.modules else None
    return [cell for cell in history or () if _is_python(cell)]


def _is_python(text: str) -> bool:
    try:
        return bool(ast.parse(text).body)
    except SyntaxError:
        return False


def _of_notebook(cells: list[str], stack: tuple[Frame, ...], wanted: set[str]) -> list[Statement]:
    if not cells:
        return []
    earlier = sum(cell.count("\n") + 1 for cell in cells[:-1])
    running = {earlier + line for file, line in stack if "".join(linecache.getlines(file)).strip() == cells[-1].strip()}
    return [Statement(each.text) for each in slice_setup("", "\n".join(cells), running, wanted)]


def _root(module: str, file: str) -> str:
    """Returns the folder from which the module is imported."""
    path = Path(file)
    if path.name == "__init__.py":
        path = path.parent
    return str(path.parents[module.count(".")])
