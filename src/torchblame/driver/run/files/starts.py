"""The driver's side: makes each start of the job find the files as the first did, and leave them as the first did."""

import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from torchblame.driver.run.files import store
from torchblame.driver.run.files.ahead import keep_ahead
from torchblame.driver.run.files.effects import Effect, changes_in, effects_of
from torchblame.driver.run.files.listing import Listing, listing_of
from torchblame.driver.run.files.rescue import rescue_folder
from torchblame.driver.run.files.undoing import Undoing
from torchblame.model.files.changes import ChangeKind, FileChange, named
from torchblame.model.files.log import Act, UndoLog
from torchblame.model.files.territory import Territory, path_of

FIRST_BUDGET = 1 << 30
"""The most bytes that the first start is made to copy."""


class OutputFolder(Protocol):
    path: Path
    originals: Path


@dataclass(eq=False)
class Start:
    log: str
    """The path that each process of this start passes to `keep_originals`."""
    number: int
    """0 for the first start."""
    refused: tuple[str, ...] = ()
    """Once it has ended: the paths that it was kept from changing, for lack of room. They void its outcome."""
    changes: tuple[FileChange, ...] | None = None
    """What it changed, or None until it has ended."""


class UsersFiles:
    """Guards the user's files. Call `begin` and `end` around each start, and `close` at the end, from any thread.

    With `resume`, the first start is that of the last search in this folder, which has ended. With
    `allow_writes`, a later start may make a change that cannot be undone.
    """

    def __init__(self, folder: OutputFolder, cwd: str, *, resume: bool = False, allow_writes: bool = False) -> None:
        streams = tuple(filter(None, map(path_of, (1, 2))))
        self._territory = Territory(os.path.realpath(cwd), os.path.realpath(folder.path), streams)
        self._undoing = Undoing(Path(os.path.realpath(folder.originals)), self._territory)
        self._allow_writes, self._lock = allow_writes, threading.Lock()
        self._first: tuple[UndoLog, Listing] | None = None
        self._later: UndoLog | None = None
        """The log that overlapping later starts share, so that it holds the files from before any of them."""
        self._alive: set[int] = set()
        self._to_undo: set[int] = set()
        self._refused: set[str] = set()
        self._is_rewound = False
        self._undoing.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._undoing.put_back(is_stale=True)
        if not (resume and (self._undoing.first / "effects").exists()):
            store.discard(self._undoing.first)
            if resume:  # Nothing is known of the first start, so the files count as it left them now.
                self._undoing.first.mkdir()
                store.save(self._undoing.first / "effects", {})
        self._count = 1 if self._undoing.first.exists() else 0
        store.save(self._undoing.folder / "territory", self._territory)

    def begin(self) -> Start:
        """Prepares for a start. For any but the first, it brings the files to how the first found them."""
        with self._lock:
            number, undoing = self._count, self._undoing
            if number == 0:
                undoing.first.mkdir(exist_ok=True)
                self._first = (log := UndoLog(str(undoing.first))), listing_of(self._territory)
            else:
                if not self._is_rewound and 0 not in self._alive:
                    self._is_rewound = True
                    undoing.rewind()
                log = self._later = self._later or self._new_log(number)
            may_lose = number == 0 or self._allow_writes or sorted(self._refused)
            settings = Path(log.folder, f"start-{number}")
            store.save(settings, [number, self._territory, None if number else FIRST_BUDGET, may_lose])
            self._count += 1
            self._alive.add(number)
            return Start(str(settings), number)

    def changes(self, start: Start) -> tuple[FileChange, ...]:
        """Returns what the start has changed so far."""
        with self._lock:
            return changes_in(self._effects(start.number)) if start.changes is None else start.changes

    def first_changes(self) -> tuple[FileChange, ...]:
        """Returns what the first start changed, even if that was before resuming."""
        with self._lock:
            return changes_in(self._effects(0) if 0 in self._alive else self._undoing.first_effects())

    def scratch_logs(self, written: Iterable[str]) -> tuple[FileChange, ...]:
        """Returns the shared logs among the `written` files: every later start appends to them, and none is undone."""
        undone = {change.path for change in self.first_changes()}
        others = (path for path in map(os.path.realpath, written) if not any(map(path.startswith, undone)))
        is_log = self._territory.is_for_scratch_logs
        return tuple(
            FileChange(path, ChangeKind.APPENDED) for path in others if is_log(path) and self._territory.has(path)
        )

    def end(self, start: Start) -> tuple[FileChange, ...]:
        """Returns what the start changed, and undoes it unless it is the first. Its processes must be gone."""
        with self._lock:
            if start.changes is None:
                if start.number not in self._alive:
                    return ()
                start.changes = changes_in(self._end_later(start) if start.number else self._end_first())
            return start.changes

    def obstacles(self) -> tuple[str, ...]:
        """Returns the paths that a start made now would not find as the first did, or could not change without harm."""
        with self._lock:
            paths = self._undoing.unlike_found | self._refused
            if 0 in self._alive:
                paths |= {path for path, effect in self._effects(0).items() if effect.is_real}
            elif not self._is_rewound:
                paths |= self._undoing.plan_rewind()[1]
            return _printable(paths)

    def notes(self) -> tuple[str, ...]:
        """Returns sentences on the changes whose author is in doubt, and on where their content is saved."""
        with self._lock:
            return self._undoing.notes()

    def close(self) -> tuple[str, ...]:
        """Puts everything as the first start left it, and returns the paths where that failed."""
        with self._lock:
            if 0 in self._alive:
                self._end_first()
            self._alive, self._to_undo, self._later, self._is_rewound = set(), set(), None, False
            self._undoing.put_back()
            return _printable(self._undoing.unlike_left)

    def _new_log(self, number: int) -> UndoLog:
        folder, listing = self._undoing.folder / f"later-{number}", listing_of(self._territory)
        if not self._undoing.ahead.exists():
            keep_ahead(listing, self._territory, str(self._undoing.ahead))
        folder.mkdir()
        store.save(folder / "listing", listing)
        return UndoLog(str(folder))

    def _effects(self, number: int) -> dict[str, Effect]:
        if number == 0 and self._first:
            with self._first[0].locked() as log:
                return effects_of(log, None, self._first[1], self._territory)
        if number not in self._alive or self._later is None:
            return {}
        with self._later.locked() as log:
            return self._undoing.effects(log, {number})

    def _end_first(self) -> dict[str, Effect]:
        store.save(self._undoing.first / "effects", effects := self._effects(0))
        self._alive.remove(0)
        return effects

    def _end_later(self, start: Start) -> dict[str, Effect]:
        assert self._later
        self._alive.remove(start.number)
        self._to_undo.add(start.number)
        with self._later.locked() as log:
            refused = {each.path for each in log.entries if each.act is Act.REFUSED and each.start == start.number}
            start.refused = _printable(refused)
            self._refused |= refused
            if any(entry.start in self._alive and entry.path in log.found for entry in log.entries):
                return self._undoing.effects(log, {start.number})  # The last of the writers undoes it all.
            own = self._undoing.effects(log, {start.number}) if len(self._to_undo) > 1 else None
            undone = self._undoing.undo(log, self._to_undo)
        self._to_undo = set()
        if not self._alive - {0} or not os.path.exists(log.folder):
            store.discard(Path(log.folder))
            self._later = self._new_log(self._count) if self._alive - {0} else None
        return undone if own is None else own


def is_unfinished(originals: Path) -> bool:
    """Whether a search has left the user's files in an earlier state, or has left a log or a message to deal with."""
    is_cut_short = (originals / "first").exists() and not (originals / "first" / "effects").exists()
    return is_cut_short or any(any(originals.glob(pattern)) for pattern in ("rewound", "later-*", "ahead", "notes"))


def recover(originals: Path, *, is_stale: bool) -> list[str]:
    """Finishes what a killed search left undone, and returns sentences for the user.

    Straight after the kill nobody is there to read them, so they are stored for the next call. That one is stale: the
    user may have worked on the files meanwhile.
    """
    originals = Path(os.path.realpath(originals))
    notes = store.load(originals / "notes", list[str]) or []
    if (territory := store.load(originals / "territory", Territory)) and is_unfinished(originals):
        out, was_changed = str(originals.parents[1]), (originals / "rewound").exists()
        if territory.out != out:
            place = rescue_folder(str(originals), territory._replace(out=out))
            return [f"A search was killed when this folder was {territory.out}. The files that it kept are in {place}."]
        undoing = Undoing(originals, territory)
        undoing.put_back(is_stale=is_stale)
        if was_changed and is_stale:
            notes.append("The last search was killed. Your files are now as the job's first run left them.")
        if undoing.unlike_left:
            notes.append(f"The last search was killed, and could not put back {named(sorted(undoing.unlike_left))}.")
        notes.extend(undoing.notes())
    if notes and not is_stale:
        store.save(originals / "notes", notes)
    else:
        with suppress(OSError):
            (originals / "notes").unlink()
    return notes


def _printable(paths: set[str]) -> tuple[str, ...]:
    return tuple(sorted(path.encode(errors="replace").decode() for path in paths))
