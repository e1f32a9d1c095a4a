"""Keeps a probe from being answered by what the first run compiled and stored under a path of the program's choosing.

A framework looks for such a file before it compiles. In a probe it does not find it, and so it compiles again.
"""

import errno
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torchblame.target.patching import Patch, patches, wrapped


class Stores:
    def __init__(self, record: Path | None = None, *, is_probe: bool = False) -> None:
        """`record` lists the paths. A run that is no probe writes it."""
        self._record, self._is_probe = record, is_probe
        known = record.read_text().splitlines() if is_probe and record and record.exists() else []
        self._hidden: set[str] = set(map(json.loads, known))

    def note(self, file: Any) -> None:
        """Notes that this run stores compiled code there."""
        if not (path := _absolute(file)):
            return
        self._hidden.discard(path)
        if self._record and not self._is_probe:
            self._record.parent.mkdir(parents=True, exist_ok=True)
            with self._record.open("a") as record:
                print(json.dumps(path), file=record)

    def hides(self, file: Any) -> bool:
        return _absolute(file) in self._hidden

    @patches
    def hiding(self) -> Iterator[Patch]:
        def stat(original: Callable[..., Any], /, path: Any, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("dir_fd") is None and self.hides(path):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
            return original(path, *args, **kwargs)

        if self._hidden:
            yield wrapped("os:stat", stat)


def _absolute(file: Any) -> str:
    return os.path.abspath(os.fsdecode(file)) if isinstance(file, (str, bytes, os.PathLike)) else ""
