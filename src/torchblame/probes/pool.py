"""Runs batches of probes side by side, within the limits of the machine and of the user's patience."""

import os
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass

import psutil

from torchblame.model.outcome import Ending, Outcome
from torchblame.model.plan import AS_IT_IS
from torchblame.model.probing import Progress, Request, StoppedError
from torchblame.probes.journal import Journal
from torchblame.probes.launcher import Launcher
from torchblame.probes.preflight import check_first_run

FIRST_TIMEOUT = 1800.0
MOST_DEFAULT_JOBS = 8
_FIRST = Request(AS_IT_IS, fresh=True)


@dataclass(frozen=True)
class Limits:
    timeout: float | None = None
    """Seconds for each probe."""
    jobs: int | None = None
    budget: float | None = None
    """Seconds for all of them."""


class Pool:
    def __init__(self, launcher: Launcher, journal: Journal, progress: Progress, limits: Limits) -> None:
        self._launcher, self._journal, self._progress, self._limits = launcher, journal, progress, limits
        self._deadline = None if limits.budget is None else time.monotonic() + limits.budget
        self._first: Outcome | None = None
        self.width = 1
        """Stays at one until the first run has shown that more is safe."""

    @property
    def count(self) -> int:
        return len(self._journal)

    def run(self, requests: Sequence[Request]) -> list[Outcome]:
        missing = [request for request in dict.fromkeys(requests) if request not in self._journal]
        if missing:
            self._run_all(missing)
        if self._first is None and _FIRST in requests:
            self._first = self._journal[_FIRST]
            check_first_run(self._first)
            self.width = self._safe_width(self._first)
        return [self._journal[request] for request in requests]

    def _run_all(self, requests: list[Request]) -> None:
        left = None if self._deadline is None else self._deadline - time.monotonic()
        with ThreadPoolExecutor(self.width) as threads:
            try:
                futures = [threads.submit(self._run_one, request) for request in requests if left is None or left > 0]
                done, waiting = wait(futures, timeout=left, return_when=FIRST_EXCEPTION)
                for future in done:
                    future.result()
                if waiting or not futures:
                    raise StoppedError("the time budget ran out")
            except BaseException:
                self._launcher.cancelled.set()
                threads.shutdown(cancel_futures=True)
                raise

    def _run_one(self, request: Request) -> None:
        try:
            outcome = self._launcher.launch(request, self._timeout(), watch_footprint=request == _FIRST)
            self._journal.add(request, outcome)
        except OSError as error:
            raise StoppedError(f"a probe could not be run or recorded: {error.strerror or error}") from error
        self._progress.probed(self.count)

    def _timeout(self) -> float:
        if self._limits.timeout is not None:
            return self._limits.timeout
        first = self._first
        if first is None or (first.failure and first.failure.ending is Ending.TIMEOUT):
            return FIRST_TIMEOUT
        # The first run may have had warm caches, and may have died long before the script's end.
        return max(FIRST_TIMEOUT, round(10 * first.seconds))

    def _safe_width(self, first: Outcome) -> int:
        footprint = first.footprint
        shared = [f"writes {_some(footprint.written)}"] if footprint.written else []
        shared += [f"listens on port {_some(footprint.ports)}"] if footprint.ports else []
        if shared:
            self._progress.tell(f"The script {' and '.join(shared)}, so probes will run one at a time.")
            return 1
        if self._limits.jobs is not None:
            return self._limits.jobs
        if set(first.devices) - {"cpu", "meta"}:
            return 1  # Two copies of the script may not fit into the device's memory.
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        room = psutil.virtual_memory().available // max(2 * footprint.memory, 1)
        return max(1, min(cores, room, MOST_DEFAULT_JOBS))


def _some(things: Sequence[object], most: int = 5) -> str:
    more = f" and {len(things) - most} more" if len(things) > most else ""
    return ", ".join(map(str, things[:most])) + more
