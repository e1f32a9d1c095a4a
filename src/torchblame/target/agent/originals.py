"""Intercepts each change to a file, and first writes the original to the undo log."""

import errno
import fcntl
import json
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice
from types import FrameType
from typing import Any, NoReturn
from urllib.parse import unquote

from torchblame.debug_log import swallowing
from torchblame.model.files.log import Act, UndoLog
from torchblame.model.files.territory import Territory, is_for_temporary_files, path_of
from torchblame.model.files.versions import look, parents, tree
from torchblame.model.source import Owner, owner
from torchblame.target.agent import native_writes
from torchblame.target.agent.imports import when_imported

Intents = Iterator[tuple[str, Act]]
"""The real paths that an operation is about to change, and how. One that is bound to fail has none."""

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_MOST_RENAMED = 100_000
_ONLY_NOTED = (Act.PROGRAM, Act.TEMPORARY)
_STARTS_A_PROGRAM = {"subprocess.Popen", "os.system", "os.posix_spawn", "os.exec"}


def _real(path: Any, folder: int | None = None, *, follow: bool = False) -> str:
    if isinstance(path, int):
        return path_of(path)
    name = os.fsdecode(path)
    if folder is not None and folder >= 0:
        name = os.path.join(path_of(folder), name)
    parent, last = os.path.split(name.rstrip("/"))
    is_plain = not follow and last not in ("", ".", "..")
    return os.path.join(os.path.realpath(parent), last) if is_plain else os.path.realpath(name)


def _open(path: Any, _mode: object, flags: int) -> Intents:
    if isinstance(path, int):
        return
    now = look(path := _real(path, follow=True))
    if flags & os.O_APPEND and not flags & os.O_TRUNC and _guard.territory.is_for_scratch_logs(path):
        return
    if not now.exists and flags & os.O_CREAT:
        yield from _create(path)
    elif now.is_file and not flags & os.O_EXCL:
        yield path, Act.APPEND if flags & os.O_APPEND and not flags & os.O_TRUNC else Act.WRITE


def _write(path: Any, *_: object) -> Intents:
    return _open(_real(path), None, os.O_CREAT)


def _save(path: Any) -> Intents:
    """Yields both things that a native writer may do: write in place, or replace the file or a link to it."""
    yield from _write(path)
    yield from _remove(path, None)


def _create(path: Any, folder: int | None = None) -> Intents:
    if not look(path := _real(path, folder)).exists and look(os.path.dirname(path)).is_folder:
        yield path, Act.NAME


def _link(source: Any, path: Any, source_folder: int | None, folder: int | None) -> Intents:
    """Yields the new link and also its source, which can from now on be changed under the new name."""
    for intent in _create(path, folder):
        yield from _stamp(source, source_folder)
        yield intent


def _remove(path: Any, folder: int | None) -> Intents:
    if look(path := _real(path, folder)).exists:
        yield path, Act.NAME


def _rename(source: Any, target: Any, source_folder: int | None, target_folder: int | None) -> Intents:
    source, target = _real(source, source_folder), _real(target, target_folder)
    if look(source).exists:
        for path in islice(tree(source), _MOST_RENAMED):
            yield path, Act.NAME
            yield target + path[len(source) :], Act.NAME


def _stamp(path: Any, *rest: Any) -> Intents:
    if look(path := _real(path, rest[-1], follow=True)).exists:
        yield path, Act.STAMP


def _connect(database: Any) -> Intents:
    name, query = os.fsdecode(database), ""
    if name.startswith("file:"):
        name, _, query = unquote(name.removeprefix("file:").removeprefix("//localhost")).partition("?")
    if name not in ("", ":memory:") and not {"mode=ro", "mode=memory", "immutable=1"} & set(query.split("&")):
        for suffix in ("", "-journal", "-wal", "-shm"):
            yield from _write(os.path.realpath(name) + suffix)


_EVENTS: dict[str, Callable[..., Intents]] = {
    "open": _open,
    "os.truncate": _write,
    "os.mkdir": lambda path, _mode, folder: _create(path, folder),
    "os.symlink": lambda _source, path, folder: _create(path, folder),
    "os.link": _link,
    "os.remove": _remove,
    "os.rmdir": _remove,
    "os.rename": _rename,
    "os.chmod": _stamp,
    "os.utime": _stamp,
    "sqlite3.connect": _connect,
}


class _FileGuard:
    """The audit hook and its state. There is one in a process, since an audit hook cannot be removed."""

    def __init__(self) -> None:
        self.territory = Territory("/")
        self.log: UndoLog | None = None
        self.may_lose: bool | list[str] = True
        self.forbidden: Callable[[], NoReturn] | None = None
        self.temporary: set[str] = set()
        self._is_installed = False
        self._busy, self._lock = threading.local(), threading.Lock()

    def install(self, lifetime: ExitStack) -> None:
        if self._is_installed:
            return
        self._is_installed, watched = True, {*_EVENTS, *_STARTS_A_PROGRAM}

        def audit(event: str, args: tuple[Any, ...]) -> None:
            if event not in watched or _EVENTS is None:  # Python clears a module's names as it shuts down.
                return
            if event not in _EVENTS:
                self.before(partial(_program, sys._getframe().f_back), None)
            elif event != "open" or args[2] & _WRITING:
                self.before(partial(_EVENTS[event], *args), sys._getframe().f_back)

        def saves(path: object) -> None:
            if isinstance(path, (str, bytes, os.PathLike)):
                self.before(partial(_save, path), None)

        def watch_writers(module: str) -> None:
            lifetime.enter_context(native_writes.watched_in(module, saves))

        sys.addaudithook(audit)
        os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.Lock()))
        for hook in (audit, saves):
            when_imported("torch", partial(native_writes.hide_from_dynamo, hook))
        for module in native_writes.NATIVE_WRITERS:
            when_imported(module, partial(watch_writers, module))

    def before(self, intents: Callable[[], Intents], caller: FrameType | None) -> None:
        if getattr(self._busy, "is_set", False) or not (self.log or self.forbidden):
            return
        self._busy.is_set, refused = True, None
        try:
            # Bad arguments are for the operation itself to report, and a log that cannot be written stops nothing.
            with swallowing("keeping the original of a file"):
                refused = self._keep(list(intents()), caller)
            if refused and self.forbidden:
                self.forbidden()
        finally:
            self._busy.is_set = False
        if refused:
            raise PermissionError(errno.EACCES, "torchblame has no room to keep the original", refused)

    def _keep(self, intents: list[tuple[str, Act]], caller: FrameType | None) -> str | None:
        """Logs the originals of these paths. Returns a path that must not be changed, if there is one."""
        if caller and caller.f_globals.get("__name__") == "tempfile":
            intents = [(path, Act.TEMPORARY if self._is_new_temporary(path) else act) for path, act in intents]
            self.temporary.update(path for path, act in intents if act is Act.TEMPORARY)
        intents = [(path, act) for path, act in intents if act in _ONLY_NOTED or self.is_users(path)]
        if not intents:
            return None
        if self.log is None or (self.forbidden and not os.path.isdir(self.log.folder)):
            return next((path for path, act in intents if act not in _ONLY_NOTED), None)
        with self._lock, self.log.locked() as log:
            self.temporary |= log.temporary
            for path, act in intents:
                if act in _ONLY_NOTED:
                    log.note(act, path)
                elif self.is_users(path) and (self.forbidden or not self._may_change(log, path, act)):
                    return path
        return None

    def _may_change(self, log: UndoLog, path: str, act: Act) -> bool:
        if not is_for_temporary_files(folder := os.path.dirname(path)):
            log.keep(folder, Act.STAMP)
        if log.keep(path, act):
            return True
        if self.may_lose is True or path in (self.may_lose or ()):
            log.give_up(path)
            return True
        log.note(Act.REFUSED, path)
        return False

    def is_users(self, path: str) -> bool:
        is_temporary = path in self.temporary or not self.temporary.isdisjoint(parents(path))
        return bool(path) and not is_temporary and self.territory.has(path) and not look(path).is_special

    def _is_new_temporary(self, path: str) -> bool:
        return is_for_temporary_files(os.path.dirname(path)) and not look(path).exists


def _program(frame: FrameType | None) -> Intents:
    while frame and owner(frame.f_code.co_filename) is Owner.PYTHON:
        frame = frame.f_back
    if frame and owner(frame.f_code.co_filename) is Owner.USER:
        yield "", Act.PROGRAM


_guard = _FileGuard()


def keep_originals(log: str, lifetime: ExitStack) -> None:
    """Makes this process and its forks keep each file's original before changing it. `log` is a `Start.log`."""
    try:
        with open(log, "rb") as file:
            start, territory, budget, _guard.may_lose = json.load(file)
    except OSError:
        return  # This process has outlived its start, or is on another machine.
    _guard.territory, _guard.log = Territory(*territory), UndoLog(os.path.dirname(log), start, budget)
    _guard.install(lifetime)
    lifetime.callback(setattr, _guard, "log", None)


_for_life = ExitStack()


def forbid_changes(then: Callable[[], NoReturn]) -> None:
    """From now on, calls `then` in place of any change to a user's file.

    A write to a file that is already open cannot be seen coming. If it is open for writing only, it goes nowhere.
    """
    if _guard.log is None:
        _guard.territory = Territory(os.getcwd())
    _guard.install(_for_life)
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            only_writes = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY
            if descriptor > 2 and only_writes and _guard.is_users(path_of(descriptor)):
                os.dup2(nowhere, descriptor, inheritable=os.get_inheritable(descriptor))
    os.close(nowhere)
    _guard.forbidden = then
