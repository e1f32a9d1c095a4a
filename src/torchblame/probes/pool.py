"""Runs batches of probes side by side, within the limits of the machine and of the user's patience."""

import math
import os
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

import psutil
from msgspec import structs

from torchblame.model import capture
from torchblame.model.failure import Ending
from torchblame.model.outcome import Footprint, Outcome
from torchblame.model.plan import AS_IT_IS, COMPARED, Watch
from torchblame.model.probing import Progress, Request, StoppedError, Variant
from torchblame.probes.folder import Folder
from torchblame.probes.journal import Journal
from torchblame.probes.launcher import Launcher
from torchblame.probes.order import Capturing
from torchblame.probes.preflight import check_first_run

FIRST_TIMEOUT = 1800.0
MOST_DEFAULT_JOBS = 8
_FIRST = Request(AS_IT_IS, fresh=True), Request(COMPARED, fresh=True)
_TORCH_ALONE = 1 << 30
_SURVEY_GRACE = 60


@dataclass(frozen=True)
class Limits:
    timeout: float | None = None
    """Seconds for each probe."""
    jobs: int | None = None
    budget: float | None = None
    """Seconds for all of them."""
    capture: int = capture.DEFAULT_LIMIT
    """The most bytes that a capture may take."""


class Pool:
    """`tensors` are those of a capture from elsewhere. One that the script's first run leaves goes to `folder`."""

    def __init__(
        self,
        launcher: Launcher,
        journal: Journal,
        progress: Progress,
        limits: Limits,
        folder: Folder,
        tensors: Path | None = None,
    ) -> None:
        self._launcher, self._journal, self._progress, self._limits = launcher, journal, progress, limits
        self._folder, self.tensors = folder, (str(tensors or folder.capture / capture.TENSORS),)
        self._deadline = None if limits.budget is None else time.monotonic() + limits.budget
        self._first: Outcome | None = None
        self._knows_footprint = False
        self._variants = {"": Variant()}
        self.width = 1
        """Stays at one until a run has shown that more is safe."""

    @property
    def count(self) -> int:
        return len(self._journal)

    @property
    def seconds_left(self) -> float:
        return math.inf if self._deadline is None else self._deadline - time.monotonic()

    def name_of(self, variant: Variant) -> str:
        name = self._launcher.add(variant)
        self._variants[name] = variant
        return name

    def width_of(self, variant: Variant) -> int:
        memory = self._first.footprint.memory if self._first else _TORCH_ALONE
        return self._width_for(variant.devices, memory) if variant.script else self.width

    def run(self, requests: Sequence[Request]) -> list[Outcome]:
        missing = [request for request in dict.fromkeys(requests) if request not in self._journal]
        if missing:
            self._run_all(missing, min(self.width_of(self._variants[request.variant]) for request in missing))
        for request in requests:
            if not request.variant:
                self._learn_from(request, self._journal[request])
        return [self._journal[request] for request in requests]

    def _learn_from(self, request: Request, outcome: Outcome) -> None:
        if outcome.capture and self._draft(request).exists() and not self._folder.capture.exists():
            self._folder.keep_capture(self._draft(request))
        if self._first is None and request in _FIRST:
            self._first = outcome
            check_first_run(outcome)
        # A run that was stopped at a wrong call has not shown what the rest of the script does.
        cut_short = outcome.failure is not None and outcome.failure.ending is Ending.WRONG
        if self._first and not self._knows_footprint and not cut_short:
            self._knows_footprint = True
            self.width = self._safe_width(outcome.footprint, self._first.devices)

    def _draft(self, request: Request) -> Path:
        return self._folder.scratch / f"capture-{request.attempt}"

    def _run_all(self, requests: list[Request], width: int) -> None:
        left = None if self._deadline is None else self._deadline - time.monotonic()
        self._launcher.cancelled.clear()
        with ThreadPoolExecutor(width) as threads:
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
        draft, watch_footprint = self._draft(request), not request.variant and not self._knows_footprint
        may_capture = request.plan == COMPARED and not request.variant and not self._folder.capture.exists()
        capturing = Capturing(str(draft), self._limits.capture) if may_capture else None
        try:
            outcome = self._launcher.launch(
                request, self._timeout(request), watch_footprint=watch_footprint, capture=capturing
            )
            if capturing and outcome.failure and draft.exists():
                outcome = structs.replace(outcome, capture=capture.load(draft))
            self._journal.add(request, outcome)
        except OSError as error:
            raise StoppedError(f"a probe could not be run or recorded: {error.strerror or error}") from error
        self._progress.probed(self.count)

    def _timeout(self, request: Request) -> float:
        first, usual = self._first, self._usual_timeout()
        was_cut_short = first and first.failure and first.failure.ending is Ending.WRONG
        if first and was_cut_short and Watch.FAKES in request.plan.watch and not request.variant:
            return min(usual, round(_SURVEY_GRACE + 3 * first.seconds))  # It only records, and the job may be long.
        return min(usual, self._variants[request.variant].timeout or usual)

    def _usual_timeout(self) -> float:
        if self._limits.timeout is not None:
            return self._limits.timeout
        first = self._first
        if first is None or (first.failure and first.failure.ending is Ending.TIMEOUT):
            return FIRST_TIMEOUT
        # The first run may have had warm caches, and may have died long before the script's end.
        return max(FIRST_TIMEOUT, round(10 * first.seconds))

    def _safe_width(self, footprint: Footprint, devices: Iterable[str]) -> int:
        shared = [f"writes {_some(footprint.written)}"] if footprint.written else []
        shared += [f"listens on port {_some(footprint.ports)}"] if footprint.ports else []
        if shared:
            self._progress.tell(f"The script {' and '.join(shared)}, so probes will run one at a time.")
            return 1
        return self._width_for(devices, footprint.memory)

    def _width_for(self, devices: Iterable[str], memory: int) -> int:
        if self._limits.jobs is not None:
            return self._limits.jobs
        if set(devices) - {"cpu", "meta"}:
            return 1  # Two copies of the script may not fit into the device's memory.
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        room = psutil.virtual_memory().available // max(2 * memory, 1)
        return max(1, min(cores, room, MOST_DEFAULT_JOBS))


def _some(things: Sequence[object], most: int = 5) -> str:
    more = f" and {len(things) - most} more" if len(things) > most else ""
    return ", ".join(map(str, things[:most])) + more
