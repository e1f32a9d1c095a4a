"""Command lines that work from any folder."""

import re
import sys
from pathlib import Path


def python_running(module: str, *args: str) -> list[str]:
    """Returns a command that calls a module's `main`. Unlike `-m`, it ignores namesakes in the working directory."""
    code = f"import sys; sys.path[:] = filter(None, sys.path); from {module} import main; main(*sys.argv[1:])"
    return [sys.executable, "-c", code, *args]


def is_plain(path: Path) -> bool:
    """Whether the path needs no quoting. Inductor puts its cache folder into command lines and code unquoted."""
    return bool(re.fullmatch(r"[\w/.+@=,-]+", str(path), re.ASCII))
