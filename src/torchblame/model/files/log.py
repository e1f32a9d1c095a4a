"""The undo log: what each path held before its first change. Any number of processes and threads may share one."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from typing import NamedTuple

from torchblame.model.files.versions import ABSENT, Version, content, is_kept, look, parents, sample_of, uncopied

_SMALL = 1 << 20


class Act(str, Enum):
    NAME = "name"
    """The path is created, removed or replaced."""
    WRITE = "write"
    APPEND = "append"
    STAMP = "stamp"
    """Its mode or its time changes."""
    TEMPORARY = "temporary"
    """The `tempfile` module made up this name in the system's folder."""
    REFUSED = "refused"
    """A change was prevented, since it could not have been undone."""
    PROGRAM = "program"
    """The job's own code starts another program. There is no path."""


class Entry(NamedTuple):
    start: int
    act: Act
    path: str


class UndoLog:
    """Reads and writes the log in `folder`, on behalf of one start. Use it only within `locked`.

    Copies take at most `budget` bytes, if there is one, and then the job comes first: nothing is kept that fills the
    disk, and a change that cannot be undone is taken to happen all the same.
    """

    def __init__(self, folder: str, start: int = 0, budget: int | None = None) -> None:
        self.folder, self._start, self._budget = folder, start, budget
        self.found: dict[str, Version] = {}
        self.entries: set[Entry] = set()
        self.temporary: set[str] = set()
        self.by_inode: dict[str, Version] = {}
        self._lost: set[str] = set()
        self._read = self._copied = self._held = self._descriptor = 0

    @contextmanager
    def locked(self) -> Iterator["UndoLog"]:
        """Keeps every other writer out, and catches up with what they wrote."""
        descriptor = os.open(os.path.join(self.folder, "log.jsonl"), os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        try:
            with suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            self._descriptor = descriptor
            self._catch_up()
            yield self
        finally:
            with suppress(OSError):  # Closing would leave the lock with a child that was forked meanwhile.
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)

    def note(self, act: Act, path: str = "") -> None:
        if Entry(self._start, act, path) not in self.entries:
            self._append(act, path)

    def keep(self, path: str, act: Act, unchanged: int = 0) -> bool:
        """Keeps what `act` is about to destroy, and returns whether it could. A write spares `unchanged` bytes."""
        now, found = look(path), self.found.get(path)
        if found is None and any(not self.found[up].is_folder for up in parents(path) if up in self.found):
            found = ABSENT
        original = self.by_inode.get(now.inode) if now.is_file else None
        if found is None and now.is_file and original is None:
            original = now._replace(link=os.path.join(self.folder, now.inode))
            with suppress(OSError):
                original = original._replace(sample=sample_of(path, now.size))
        # The entry comes first: that a file was to be kept and is not shows, but a file without an entry is never seen.
        if Entry(self._start, act, path) not in self.entries:
            self._append(act, path, (original or now) if found is None else found)
        if original is None or original.inode in self._lost:
            return original is None
        try:
            self._keep_content(path, original, act, unchanged)
        except OSError:
            if self._budget is not None:
                self.give_up(path)
            return False
        return True

    def give_up(self, path: str) -> None:
        """Records that the file is about to change although its content has not been kept."""
        if (original := self.by_inode.get(look(path).inode)) and original.inode not in self._lost:
            # The link still serves if the file turns out to be replaced, or not written after all.
            held = original.size if has_room(self.folder, self._held + original.size) else 0
            for name in (original.copy,) if held else (original.copy, original.link):
                with suppress(OSError):
                    os.unlink(name)
            self._append(Act.STAMP, path, held=held, lost=original.inode)

    def _keep_content(self, path: str, original: Version, act: Act, unchanged: int) -> None:
        if look(original.copy).exists and not uncopied(original):
            return
        if not is_kept(original, path):
            return  # It has changed unseen, which a copy would only hide.
        with suppress(OSError):
            os.link(path, original.link)
        if (is_linked := look(original.link).exists) and act is Act.NAME:
            if self._budget is not None:  # The job may be removing it to make room.
                self._check_room(self._held + original.size)
                self._append(act, path, held=original.size)
            return
        if act is Act.STAMP or (act is Act.APPEND and original.size > _SMALL):
            unchanged = original.size
        elif not is_linked:
            unchanged = 0
        if not look(original.copy).exists or unchanged < uncopied(original):
            self._copy(path, original, act, min(unchanged, original.size))

    def _copy(self, path: str, original: Version, act: Act, start: int) -> None:
        size, draft = original.size - start, os.path.join(self.folder, "draft")
        self._check_room(size)
        if self._budget is not None and size > _SMALL and self._copied + size > self._budget:
            raise OSError("too large to copy")
        try:
            with open(draft, "wb") as file:
                file.writelines(content(original, path, start))
            os.replace(draft, original.copy)
        finally:
            with suppress(OSError):
                os.unlink(draft)
        self._append(act, path, copied=size)

    def _check_room(self, size: int) -> None:
        if not has_room(self.folder, size):
            raise OSError("too little room")

    def _append(
        self, act: Act, path: str, found: Version | None = None, *, copied: int = 0, held: int = 0, lost: str = ""
    ) -> None:
        # The leading newline ends any line that a kill has cut short.
        line = json.dumps([self._start, act.value, path, found, copied, held, lost])
        os.write(self._descriptor, f"\n{line}\n".encode())
        self._catch_up()

    def _catch_up(self) -> None:
        added = os.pread(self._descriptor, max(os.fstat(self._descriptor).st_size - self._read, 0), self._read)
        self._read += len(added)
        for line in filter(None, added.splitlines()):
            try:
                start, act, path, found, copied, held, lost = json.loads(line)
            except ValueError:
                continue
            self.entries.add(entry := Entry(start, Act(act), path))
            self._copied, self._held = self._copied + copied, self._held + held
            if lost:
                self._lost.add(lost)
            if entry.act is Act.TEMPORARY:
                self.temporary.add(path)
            if found and (version := self.found.setdefault(path, Version(*found))).is_file:
                self.by_inode.setdefault(version.inode, version)


def has_room(folder: str, size: int) -> bool:
    """Whether `size` bytes can be written to the folder and leave as much again free for the job."""
    return 2 * size <= shutil.disk_usage(folder).free
