"""torchblame's own log. The driver and every probe append to one file, and whatever they swallow goes there."""

import logging
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

is_verbose = False
"""Whether a command shows the log as it is written."""
_MOST_ALIKE = 3
"""A handler may run at every call of a long job, so each logs only so many errors in one process."""


class _Appending(logging.Handler):
    path: str | None = None

    def emit(self, record: logging.LogRecord) -> None:
        # Opened anew each time, since the script may fork, or close descriptors that it does not own.
        if self.path:
            with suppress(OSError), open(self.path, "a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(f"{self.format(record)}\n")


log = logging.Logger("torchblame")
"""It is outside `logging`'s tree, so the program's configuration neither prints nor silences it."""
log.manager = logging.Manager(logging.root)  # `logging.disable` acts on the common one.
log.addHandler(_file := _Appending())
_file.setFormatter(logging.Formatter("%(asctime)s %(process)d %(module)s: %(message)s"))
_swallowed: Counter[tuple[str, int]] = Counter()


def current_path() -> str | None:
    return _file.path


@contextmanager
def writing_to(path: str | None) -> Iterator[None]:
    before, _file.path = _file.path, path
    try:
        yield
    finally:
        _file.path = before


@contextmanager
def showing(path: Path) -> Iterator[None]:
    """Copies to standard error whatever any process adds to the log meanwhile."""
    done = threading.Event()

    def follow(file: IO[str]) -> None:
        while not done.wait(0.2):
            sys.stderr.write(file.read())
        sys.stderr.write(file.read())

    with path.open("a+", encoding="utf-8", errors="replace") as file:
        (thread := threading.Thread(target=follow, args=(file,), daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()


def swallowed(doing: str, depth: int = 1) -> None:
    """Logs the error that is being handled, with its traceback. `doing` reads well after "while"."""
    caller = sys._getframe(depth)
    _swallowed[site := (caller.f_code.co_filename, caller.f_lineno)] += 1
    if _swallowed[site] <= _MOST_ALIKE:
        log.debug("An error while %s:", doing, exc_info=True, stacklevel=depth + 1)


@contextmanager
def swallowing(doing: str) -> Iterator[None]:
    """Logs and drops any error of the block."""
    try:
        yield
    except Exception:
        swallowed(doing, depth=3)
