"""Gives every probe the same standard input."""

import os
import select
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_CHUNK = 1 << 16


class RepeatedStdin:
    """Spools our input for every probe, only a little ahead of them since it may never end. A file keeps its offset."""

    def __init__(self, source: int | None, spool: Path) -> None:
        self._source, self._spool = source, spool
        self._size, self._ended = 0, False
        self._lock = threading.Lock()

    @contextmanager
    def input(self) -> Iterator[int]:
        """Yields a descriptor for one probe to read from."""
        done = threading.Event()
        if self._source is None or (self._ended and not self._size):
            reading = os.open(os.devnull, os.O_RDONLY)
        else:
            reading, writing = os.pipe()
            threading.Thread(target=self._feed, args=(self._source, writing, done), daemon=True).start()
        try:
            yield reading
        finally:
            done.set()
            os.close(reading)

    def _feed(self, source: int, writing: int, done: threading.Event) -> None:
        with suppress(OSError), open(writing, "wb") as pipe:
            offset = 0
            while not done.is_set() and (offset < self._size or not self._ended):
                if offset == self._size:
                    self._fetch(source, offset)
                    continue
                with self._spool.open("rb") as spool:
                    chunk = os.pread(spool.fileno(), min(_CHUNK, self._size - offset), offset)
                offset += pipe.write(chunk)
                pipe.flush()

    def _fetch(self, source: int, offset: int) -> None:
        with self._lock:
            if offset < self._size or self._ended or not select.select([source], [], [], 0.1)[0]:
                return
            try:
                chunk = os.pread(source, _CHUNK, os.lseek(source, 0, os.SEEK_CUR) + offset)
            except OSError:
                chunk = os.read(source, _CHUNK)
            with self._spool.open("ab") as spool:
                spool.write(chunk)
            self._size, self._ended = self._size + len(chunk), not chunk


def repeatable_input() -> int | None:
    """Returns our standard input, unless it is closed or a terminal, where a person would type it for each probe."""
    try:
        os.fstat(0)
    except OSError:
        return None
    return None if os.isatty(0) else 0
