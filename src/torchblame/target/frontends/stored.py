"""What a program saves and loads: which of it this process made, and where a probe may write it."""

import hashlib
import os
import uuid
from pathlib import Path
from typing import Any, Generic, TypeVar

from torchblame.model.files.territory import Territory
from torchblame.model.protocol.events import Loaded, Void
from torchblame.model.protocol.outcome import Foreign
from torchblame.model.source import live_frames, pick_sources
from torchblame.target.decisions.switchboard import Switchboard

T = TypeVar("T")
_TAIL = 1 << 20
"""An archive ends with the checksums of all that is in it."""


class Shelf(Generic[T]):
    """Knows a saved thing again by its content, even if the file has been moved. A file is a path or a buffer."""

    def __init__(self, board: Switchboard) -> None:
        self._board = board
        self._saved: dict[bytes, T] = {}
        self._diverted: dict[str, str] = {}

    def destination(self, file: Any) -> Any:
        if (chosen := destination(self._board, file)) is not file:
            self._diverted[os.path.realpath(file)] = chosen
        return chosen

    def source(self, file: Any) -> Any:
        return self._diverted.get(os.path.realpath(file), file) if _is_path(file) else file

    def note(self, file: Any, made: T) -> None:
        if key := _fingerprint(file):
            self._saved[key] = made

    def hold_place(self, file: Any, made: T) -> None:
        """Writes a token in place of something that the plan has left unmade."""
        if _is_path(file):
            Path(file).write_bytes(token())
        else:
            file.write(token())
        self.note(file, made)

    def find(self, file: Any) -> T | None:
        return self._saved.get(_fingerprint(file))


def destination(board: Switchboard, file: Any) -> Any:
    """Returns where to write. What a probe writes in a cache folder is never undone, so that goes elsewhere."""
    board.stores.note(file)
    if board.scratch and _is_path(file) and not Territory(os.getcwd()).has(os.path.realpath(file)):
        board.scratch.mkdir(parents=True, exist_ok=True)
        return str(board.scratch / f"{uuid.uuid4().hex}{Path(file).suffix}")
    return file


def token() -> bytes:
    return f"Not compiled, in a probe of torchblame's: {uuid.uuid4().hex}".encode()


def report_loading(board: Switchboard, what: str, file: Any) -> None:
    """Reports compiled code that was not made in this process. If the first run made it, a probe proves nothing."""
    board.emit(made_elsewhere(what, file))
    if board.stores.hides(file):
        board.emit(Void(f"it loads {what} {os.fspath(file)} from a cache of the program's own. Switch that cache off"))


def made_elsewhere(what: str, file: Any = None) -> Loaded:
    """Returns the event for something that is being loaded, and was not made in this process."""
    return Loaded(Foreign(f"{what} {os.fspath(file)}" if _is_path(file) else what, pick_sources(live_frames())))


def _is_path(file: Any) -> bool:
    return isinstance(file, (str, os.PathLike))


def _fingerprint(file: Any) -> bytes:
    """Returns nothing for a file that cannot be read. That is for torch to complain of."""
    try:
        if _is_path(file):
            with open(file, "rb") as opened:
                return _digest(opened)
        if not file.readable():
            file.flush()
            return _fingerprint(file.name)
        position = file.tell()
        try:
            return _digest(file)
        finally:
            file.seek(position)
    except (OSError, AttributeError, ValueError):
        return b""


def _digest(opened: Any) -> bytes:
    size = opened.seek(0, os.SEEK_END)
    opened.seek(max(0, size - _TAIL))
    return hashlib.sha256(b"%d" % size + opened.read()).digest()
