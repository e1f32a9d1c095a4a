"""The output folder. It may hold the user's files too, and those are never touched."""

import fcntl
import hashlib
import json
import os
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO

from torchblame import debug_log
from torchblame.debug_log import log, writing_to
from torchblame.driver.run.files import is_unfinished, recover
from torchblame.model.errors import FolderError, UsageError
from torchblame.model.programs import capture
from torchblame.model.results import EARLIER, EXAMPLE, GRAPHS, RESULTS, STATE, TRACE

_REAPER_SECONDS = 60
_LONGEST_LOG = 4 << 20
"""A command adds to the debug log of those before it, unless that has more bytes than this."""


class Folder:
    """The paths in the output folder. A result counts as ours while its digest is in `.torchblame/written/`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.journal = path / STATE / "journal.jsonl"
        self.capture = path / capture.FOLDER
        self.scratch = path / STATE / "scratch"
        self.by_hand = path / STATE / "by-hand"
        self.originals = path / STATE / "originals"
        self.reaper_lock = path / STATE / "reaper-lock"
        self.debug_log = path / STATE / "debug.log"
        self._written = path / STATE / "written"
        self._moving = path / STATE / "moving"
        self._draft = path / STATE / "draft"

    def write(self, name: str, content: bytes) -> Path:
        assert name in (*RESULTS, EXAMPLE) or name.startswith(f"{GRAPHS}/")
        self._check(name)
        self._draft.write_bytes(content)
        self._remember(name, content)
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        return self._draft.replace(self.path / name)

    def keep_capture(self, draft: Path) -> None:
        self._remember(capture.FOLDER, (draft / capture.DESCRIPTION).read_bytes())
        draft.rename(self.capture)

    def check_results(self, names: Sequence[str]) -> None:
        for name in (*names, *self._graph_files()):
            self._check(name)

    def set_aside(self, names: Sequence[str] = RESULTS, *, with_capture: bool = False) -> Path | None:
        """Moves these results (if any) to a new folder in `earlier/`, and returns it. Graphs go with a trace."""
        self.check_results(names)
        if with_capture:
            self.check_capture()
        names = (*names, *(self._graph_files() if TRACE in names else ()), *([capture.FOLDER] if with_capture else ()))
        if not (present := [name for name in names if os.path.lexists(self.path / name)]):
            return None
        earlier = self.path / EARLIER
        try:
            earlier.mkdir(exist_ok=True)
            last = max((int(name) for name in os.listdir(earlier) if name.isdecimal()), default=0)
            # The list is written first, so that after a kill the rest joins what has been moved.
            self._draft.write_text(json.dumps([str(last + 1), present]))
            self._draft.replace(self._moving)
            return self.finish_moving()
        except OSError as error:
            raise FolderError(f"cannot move the last results to {earlier}: {error.strerror}") from error

    def finish_moving(self) -> Path | None:
        """Carries out the move that `set_aside` has listed, if there is one."""
        if not self._moving.exists():
            return None
        number, names = json.loads(self._moving.read_text())
        place = Path(self.path, EARLIER, number)
        for name in names:
            (place / name).parent.mkdir(parents=True, exist_ok=True)
            if os.path.lexists(self.path / name) and not os.path.lexists(place / name):
                shutil.move(self.path / name, place / name)
            self._forget(name)
        self._moving.unlink()
        return place

    def _forget(self, name: str) -> None:
        (self._written / name).unlink(missing_ok=True)
        for parent in Path(name).parents[:-1]:
            for root in (self.path, self._written):
                with suppress(OSError):  # It goes only if it is empty.
                    (root / parent).rmdir()

    def clear_results(self) -> None:
        """Removes results of an earlier run, and the files of its graphs, so that none is taken for this run's."""
        self.check_results(RESULTS)
        for name in (*RESULTS, *self._graph_files()):
            (self.path / name).unlink(missing_ok=True)
            self._forget(name)

    def _graph_files(self) -> list[str]:
        return [str(path.relative_to(self._written)) for path in self._written.glob(f"{GRAPHS}/**/*") if path.is_file()]

    def check_capture(self) -> None:
        if not os.path.lexists(self.capture):
            return
        is_folder = self.capture.is_dir() and not self.capture.is_symlink()
        if not is_folder or set(os.listdir(self.capture)) != {capture.DESCRIPTION, capture.TENSORS}:
            raise _not_ours(self.capture)
        self._check(capture.FOLDER, self.capture / capture.DESCRIPTION)

    def _remember(self, name: str, content: bytes) -> None:
        (self._written / name).parent.mkdir(parents=True, exist_ok=True)
        with (self._written / name).open("a") as digests:
            digests.write(hashlib.sha256(content).hexdigest() + "\n")

    def _check(self, name: str, file: Path | None = None) -> None:
        result, digests = file or self.path / name, self._written / name
        if not os.path.lexists(result):
            return
        is_plain = result.is_file() and not result.is_symlink() and digests.exists()
        if not is_plain or hashlib.sha256(result.read_bytes()).hexdigest() not in digests.read_text().split():
            raise _not_ours(result)


def _not_ours(path: Path) -> UsageError:
    return FolderError(f"{path} was not written by torchblame, or has been edited since", "Move it, or choose")


def _finish_last_run(folder: Folder) -> None:
    """Finishes what a killed run left undone, after waiting for its reaper, which may be doing so."""
    try:
        folder.finish_moving()
        if not is_unfinished(folder.originals):
            return
        deadline = time.monotonic() + _REAPER_SECONDS
        with folder.reaper_lock.open("a") as lock:
            while not _try_lock(lock):
                if time.monotonic() > deadline:
                    raise UsageError(f"the last run in {folder.path} is still putting files back. Wait for it.")
                time.sleep(0.05)
            for note in recover(folder.originals, is_stale=True):
                print(note, file=sys.stderr)
    except OSError as error:
        raise UsageError(f"cannot finish what the last run in {folder.path} left undone: {error}.") from error


def _try_lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def claimed(path: Path, *, replacing: Sequence[str] = RESULTS) -> Iterator[Folder]:
    """Locks the folder for this process and yields it, with an empty scratch folder that is removed afterwards."""
    folder = Folder(path.absolute())
    state = folder.path / STATE
    try:
        if replacing:
            folder.check_results(replacing)
        if state.exists() and any(state.iterdir()) and not (state / "lock").exists():
            raise FolderError(f"{state} was not made by torchblame", "Move it, or choose")
        state.mkdir(parents=True, exist_ok=True)
        lock = (state / "lock").open("a")
    except OSError as error:
        reason = "it is not a folder" if isinstance(error, (FileExistsError, NotADirectoryError)) else error.strerror
        raise FolderError(f"cannot use {path} for output: {reason}") from error
    with lock:
        if not _try_lock(lock):
            raise FolderError(f"another torchblame is using {path}", "Wait for it, or choose")
        with suppress(OSError):
            if folder.debug_log.stat().st_size > _LONGEST_LOG:
                folder.debug_log.unlink()
        _finish_last_run(folder)
        # A kill may have left a half-built kernel behind.
        shutil.rmtree(folder.scratch, ignore_errors=True)
        folder.scratch.mkdir(exist_ok=True)
        owner = os.getpid()
        try:
            shown = debug_log.showing(folder.debug_log) if debug_log.is_verbose else nullcontext()
            with shown, writing_to(str(folder.debug_log)):
                log.debug("Started by %s", sys.argv[:2])  # The rest may hold a password.
                yield folder
        finally:
            if os.getpid() == owner:
                shutil.rmtree(folder.scratch, ignore_errors=True)
                fcntl.flock(lock, fcntl.LOCK_UN)  # Closing would leave it with any child that was forked meanwhile.
