"""A private copy of the user's files on another machine, and the translation of paths into it and out of it."""

import os
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")


class Mirror:
    """Holds each file under `root` at its own absolute path. Only paths in `folders` are translated."""

    def __init__(self, root: Path, folders: Collection[str]) -> None:
        self._root, self._folders = os.path.realpath(root), set(folders) - {os.sep}
        choices = "|".join(map(re.escape, self._folders)) or "(?!)"
        self._start = re.compile(rf"(?<![\w.-])(?=(?:{choices})(?![\w.-]))")

    def fill(self, files: dict[str, Iterable[bytes]]) -> None:
        """Writes the files, and links to whatever else this machine has beside them, such as a data set."""
        for path, chunks in files.items():
            copy = Path(self._root + path)
            copy.parent.mkdir(parents=True, exist_ok=True)
            with copy.open("wb") as file:
                file.writelines(chunks)
            copy.chmod(0o700)  # It may be the command itself.
        for folder in self._folders:
            Path(self._root + folder).mkdir(parents=True, exist_ok=True)
        for ours, _, _ in list(os.walk(self._root)):
            real = ours.removeprefix(self._root) or os.sep
            with suppress(OSError):
                for name in set(os.listdir(real)) - {*os.listdir(ours), "__pycache__"}:
                    os.symlink(os.path.join(real, name), os.path.join(ours, name))

    def inward(self, value: T) -> T:
        """Returns the value with the user's paths turned into paths in the mirror."""
        return _rewritten(value, lambda text: self._start.sub(lambda _: self._root, text))

    def outward(self, value: T) -> T:
        return _rewritten(value, lambda text: text.replace(self._root, ""))


def import_root(file: str) -> str:
    """Returns the folder that must be on `sys.path` for this file to be imported."""
    folder = Path(file).parent
    while (folder / "__init__.py").exists() and folder != folder.parent:
        folder = folder.parent
    return str(folder)


def _rewritten(value: T, change: Callable[[str], str]) -> T:
    def walk(plain: Any) -> Any:
        if isinstance(plain, dict):
            return {key: walk(item) for key, item in plain.items()}
        if isinstance(plain, (list, tuple)):
            return [walk(item) for item in plain]
        return change(plain) if isinstance(plain, str) else plain

    return msgspec.convert(walk(msgspec.to_builtins(value)), type(value))
