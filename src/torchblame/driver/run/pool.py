"""Runs batches of probes side by side, within the limits of the machine and of the user's patience."""

import hashlib
import math
import re
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Protocol

import msgspec
from msgspec import structs

from torchblame.driver.run import machine
from torchblame.driver.run.endings import KILLED, LOST
from torchblame.driver.run.folder import Folder
from torchblame.driver.run.hosts.held import ForkFailedError
from torchblame.driver.run.hosts.launcher import NO_ROOM, Launcher
from torchblame.driver.run.journal import Journal
from torchblame.driver.run.news import News
from torchblame.driver.run.preflight import check_first_run
from torchblame.model.decisions.plan import AS_IT_IS, COMPARED, Plan, Watch
from torchblame.model.failure import Ending
from torchblame.model.files.changes import named
from torchblame.model.programs import capture
from torchblame.model.protocol.held import HeldCall, HeldPart, HeldProbe
from torchblame.model.protocol.outcome import Footprint, Outcome
from torchblame.model.protocol.probing import HELD, Progress, RefusedError, Request, StoppedError, Variant
from torchblame.model.protocol.spec import Capturing

FIRST_TIMEOUT = 1800.0
_FIRST = Request(AS_IT_IS, fresh=True), Request(COMPARED, fresh=True)
_TORCH_ALONE = 1 << 30
_SURVEY_GRACE = 60
_SMALL_CALL = 16 << 20
"""A held call with more bytes of inputs than this is made in place and in no fork, unless --jobs says otherwise."""
_AGAIN = (
    "The job will now be started again, perhaps many times. Each start finds your files as the first did, "
    "but whatever it sends elsewhere it will send each time."
)
_MOST_TRIES, _MOST_NAMED = 3, 5
_LEAST_ROOM = 64 << 10
_OUT_OF_MEMORY = re.compile("MemoryError|out of memory|(Cannot|can't) allocate memory|Killed signal terminated")
_DISK_FULL = re.compile("No space left on device|Disk quota exceeded")


@dataclass(frozen=True)
class Limits:
    timeout: float | None = None
    """Seconds for each probe."""
    jobs: int | None = None
    budget: float | None = None
    """Seconds for all of them."""
    capture: int = capture.DEFAULT_LIMIT
    """The most bytes that a capture may take."""
    goes_on: bool = False
    """Whether the job is to be cured where it goes wrong, and run to its end. Only `timeout` then limits it."""


class Cluster(Protocol):
    """Other machines. Like a fork they are a short cut, so a request for a fresh run never goes to them."""

    def width(self, first: Outcome | None, variant: Variant) -> int: ...

    def launch(
        self, request: Request, variant: Variant, limit: float, cancelled: threading.Event, *, watch_footprint: bool
    ) -> Outcome: ...


class Pool:
    """`tensors` are those of a capture from elsewhere. One that the script's first run leaves goes to `folder`.

    `consent` is asked whether the job may be started again, although these files cannot be kept from harm.
    """

    def __init__(
        self,
        launcher: Launcher,
        journal: Journal,
        progress: Progress,
        limits: Limits,
        folder: Folder,
        tensors: Path | None = None,
        consent: Callable[[tuple[str, ...]], bool] = lambda paths: False,
    ) -> None:
        self._launcher, self._journal, self._progress, self._limits = launcher, journal, progress, limits
        self._folder, self.tensors = folder, (str(tensors or folder.capture / capture.TENSORS),)
        self._deadline = None if limits.budget is None else time.monotonic() + limits.budget
        self._first: Outcome | None = None
        self._knows_footprint = self._may_overlap = self._is_crowded = False
        """Runs of the script take turns until one has shown that they need not."""
        self._shares = ""
        self._stand_by_later: Callable[[], None] | None = None
        self._has_restarted = self._is_warm_wanted = False
        self._variants = {"": Variant()}
        self._in_held: dict[str, HeldProbe] = {}
        self._forkable: dict[str, HeldCall] = {}
        """The held calls whose probes may be forks."""
        self._consent, self._allowed = consent, set[str]()
        self._news = News(progress, echo=limits.goes_on)
        self._capturing = threading.Lock()
        self.cluster: Cluster | None = None

    @property
    def width(self) -> int:
        return self.width_of(Variant())

    @property
    def count(self) -> int:
        return len(self._journal)

    @property
    def seconds_left(self) -> float:
        return math.inf if self._deadline is None else self._deadline - time.monotonic()

    def name_of(self, variant: Variant | HeldProbe) -> str:
        if isinstance(variant, HeldProbe):
            name = HELD + hashlib.sha256(msgspec.json.encode(variant)).hexdigest()[:12]
            self._in_held[name] = variant
            return name
        name = self._launcher.add(variant)
        self._variants[name] = variant
        return name

    def width_of(self, variant: Variant | HeldProbe) -> int:
        if isinstance(variant, HeldProbe):
            call = self._forkable.get(variant.id)
            return self._width_for(()) if call and (self._limits.jobs or call.input_bytes <= _SMALL_CALL) else 1
        if self.cluster is None or (self._first is None and not variant.script):
            return self._local_width(variant)
        width = self.cluster.width(self._first, variant)  # Even probes that take turns need the cluster sized.
        return width if variant.script or self._may_overlap else 1

    def stand_by(self) -> None:
        first = self._first
        if not first or not first.footprint.is_traceless or first.gpus or self._width_for(first.devices) == 1:
            return
        if first.held and first.held.input_bytes > _SMALL_CALL:
            return
        # A search in forks of the warm parent needs a check that is no such fork. One in the held job does not.
        fresh = first.held is None or first.footprint.sets_environment
        start = partial(self._launcher.stand_by, watch_footprint=not self._knows_footprint, fresh=fresh)
        self._is_warm_wanted = True
        if first.held and first.held.failure.ending is not Ending.WRONG:
            self._stand_by_later = start  # The job has its handlers still to run, and those may write files.
        else:
            start()

    def expect(self, plan: Plan) -> None:
        self._launcher.expect(plan, self._usual_timeout())

    def release(self, *, hold: bool = False) -> Outcome | None:
        self._launcher.cancelled.clear()
        with self._news.muted():
            outcome = self._launcher.release(self._usual_timeout(), hold=hold)
        if outcome and outcome.held and outcome.held.can_fork:
            self._forkable[outcome.held.id] = outcome.held
        return outcome

    def run(self, requests: Sequence[Request], *, hold: bool = False) -> list[Outcome]:
        if missing := [request for request in dict.fromkeys(requests) if request not in self._journal]:
            starved = self._run_all(missing, hold, last_try=False)
            if starved and not self._is_crowded and not self.cluster:
                self._is_crowded = True
                self._progress.tell("A probe was killed or ran out of memory, so probes will run one at a time.")
            for tries_left in reversed(range(_MOST_TRIES - 1)):
                starved = self._run_all(starved, hold, last_try=not tries_left) if starved else []
        for request in requests:
            self._learn_from(request, self._journal[request])
        return [self._journal[request] for request in requests]

    def _learn_from(self, request: Request, outcome: Outcome) -> None:
        twin = structs.replace(request, fresh=False)
        if self.cluster and twin in self._journal and not _end_alike(outcome, remote := self._journal[twin]):
            self.cluster = None
            ending = remote.void or remote.failure or "a pass"
            self._progress.tell(f"A probe ends otherwise on the cluster ({ending}), so the rest will run here.")
        if outcome.held and outcome.held.can_fork:
            self._forkable[outcome.held.id] = outcome.held
        if request.variant:
            return
        if self._first is None and request in _FIRST:
            self._first = outcome
            check_first_run(outcome)
        if self._first is None or self._knows_footprint:
            return
        self._shares = shared = _shared(outcome.footprint)
        # A run that failed has not shown what the rest of the script does.
        self._knows_footprint, self._may_overlap = bool(shared) or outcome.passed, outcome.passed and not shared

    def _run_all(self, requests: list[Request], hold: bool, *, last_try: bool) -> list[Request]:
        """Returns those that the machine spoilt, which are not recorded unless this is the last try."""
        left = None if self._deadline is None else self._deadline - time.monotonic()
        subjects = [self._in_held.get(request.variant) or self._variants[request.variant] for request in requests]
        variants = [subject for subject in subjects if isinstance(subject, Variant)]
        self._launcher.cancelled.clear()
        if self._first and any(not variant.script or variant.is_the_job for variant in variants):
            self._before_another_start(is_one_of_many=not hold)
        shares: SimpleQueue[dict[str, str]] = SimpleQueue()
        width = min(map(self._local_width, variants), default=0)
        for share in machine.gpu_shares(width, gpus_for(self._first, *variants)):
            shares.put(share)
        with ThreadPoolExecutor(min(map(self.width_of, subjects))) as threads:
            try:
                in_time = requests if left is None or left > 0 else []
                futures = [threads.submit(self._run_one, request, shares, hold, last_try) for request in in_time]
                done, waiting = wait(futures, timeout=left, return_when=FIRST_EXCEPTION)
                for future in done:
                    future.result()
                if waiting or not futures:
                    raise StoppedError("the time budget ran out")
            except BaseException:
                self._launcher.cancelled.set()
                threads.shutdown(cancel_futures=True)
                raise
        return [request for request in requests if request not in self._journal]

    def _before_another_start(self, *, is_one_of_many: bool) -> None:
        """Ends the job that is held, and makes sure that the next start can do the user's files no harm."""
        self.release()
        files = self._launcher.files
        if paths := tuple(path for path in (files.obstacles() if files else ()) if path not in self._allowed):
            if not self._consent(paths):
                raise RefusedError(f"the job must be started again, and {named(paths)} could not be kept from harm")
            self._allowed.update(paths)
        start, self._stand_by_later = self._stand_by_later, None
        if start and not is_one_of_many:
            start()
        if is_one_of_many and not self._has_restarted:
            self._has_restarted = True
            logs = files.scratch_logs(self._first.footprint.written) if files and self._first else ()
            self._progress.tell(_AGAIN + (f" It also adds to {named(log.path for log in logs)}." if logs else ""))
        if is_one_of_many and self._shares:
            self._progress.tell(f"The script {self._shares}, so probes will run one at a time.")
            self._shares = ""

    def _run_one(self, request: Request, shares: SimpleQueue[dict[str, str]], hold: bool, last_try: bool) -> None:
        try:
            if subject := self._in_held.get(request.variant):
                outcome = self._run_in_held(request, subject)
            elif self.cluster and not request.fresh:
                variant, limit = self._variants[request.variant], self._timeout(request)
                watch, cancelled = self._wants_footprint(request), self._launcher.cancelled
                outcome = self.cluster.launch(request, variant, limit, cancelled, watch_footprint=watch)
            else:
                share = shares.get()
                try:
                    outcome = self._run_here(request, share, hold)
                finally:
                    shares.put(share)
            complains = not outcome.passed and _DISK_FULL.search(f"{_message(outcome)} {outcome.output}")
            if complains or shutil.disk_usage(self._folder.path).free < _LEAST_ROOM:  # Events may have been lost.
                raise StoppedError("the disk is full")
            if last_try or (subject and subject.part is HeldPart.REST) or not self._was_starved(outcome):
                self._journal.add(request, outcome)
        except OSError as error:
            raise StoppedError(f"a probe could not be run or recorded: {error.strerror or error}") from error
        self._progress.probed(self.count)

    def _run_in_held(self, request: Request, subject: HeldProbe) -> Outcome:
        if subject.part is HeldPart.REST:
            outcome = self._launcher.probe_held(request, subject, self._limits.timeout or math.inf)
            self._news.of_the_end(outcome)
            return outcome
        if not self._is_warm_wanted:
            self._is_warm_wanted = True  # From now on, by whatever starts it again.
            self._launcher.stop_warming()
        limit = self._usual_timeout()
        if self.width_of(subject) > 1 and not request.fresh:
            try:
                return self._launcher.probe_held(request, subject, limit, fork=True)
            except ForkFailedError:
                self._forkable.pop(subject.id, None)
        return self._launcher.probe_held(request, subject, limit)

    def _run_here(self, request: Request, variables: dict[str, str], hold: bool) -> Outcome:
        is_first = self._first is None and not request.variant
        holds = hold and self.cluster is None and Watch.EAGER in request.plan.watch
        goes_on = is_first and holds and self._limits.goes_on
        draft = self._folder.scratch / f"capture-{request.attempt}"
        may_capture = request.plan == COMPARED and not request.variant and not self._folder.capture.exists()
        outcome = self._launcher.launch(
            request,
            (self._limits.timeout or math.inf) if goes_on else self._timeout(request),
            listener=self._news.listener() if is_first or holds else None,
            hold=holds,
            goes_on=goes_on,
            watch_footprint=self._wants_footprint(request),
            capture=Capturing(str(draft), self._limits.capture) if may_capture else None,
            variables=variables,
        )
        if is_first:
            self._news.of_the_end(outcome)
        if not (may_capture and outcome.failure and draft.exists()):
            return outcome
        own = capture.load(draft)
        with self._capturing:  # Repeats of the first run may fail side by side, and the first capture serves them all.
            if not self._folder.capture.exists():
                self._folder.keep_capture(draft)
        kept = capture.load(self._folder.capture)
        is_alike = kept.call == own.call and kept.failure.same_as(own.failure)
        return structs.replace(outcome, capture=kept) if is_alike else outcome

    def _wants_footprint(self, request: Request) -> bool:
        return not request.variant and not self._knows_footprint

    def _was_starved(self, outcome: Outcome) -> bool:
        """Running out of memory may also be the very failure that is being chased."""
        is_news = self._first is not None and not _OUT_OF_MEMORY.search(_message(self._first))
        if outcome.held:
            return False
        is_spoilt = outcome.void in (KILLED, LOST) or (outcome.void or "").startswith(NO_ROOM)
        return is_spoilt or (is_news and bool(_OUT_OF_MEMORY.search(_message(outcome))))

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

    def _local_width(self, variant: Variant) -> int:
        if variant.script:
            return self._width_for(variant.devices)
        return self._width_for(self._first.devices) if self._first and self._may_overlap else 1

    def _width_for(self, devices: Iterable[str]) -> int:
        if self._is_crowded:
            return 1
        if self._limits.jobs is not None:
            return self._limits.jobs
        if set(devices) - {"cpu", "meta"}:
            return 1  # Two copies of the script may not fit into the device's memory.
        return machine.default_jobs(self._first.footprint.memory if self._first else _TORCH_ALONE)


def gpus_for(first: Outcome | None, *variants: Variant) -> int:
    """How many GPUs a probe must see."""
    devices = [device.partition(":") for variant in variants for device in variant.devices]
    return max([first.gpus if first else 0, *(int(index or 0) + 1 for kind, _, index in devices if kind == "cuda")])


def _message(outcome: Outcome) -> str:
    return f"{outcome.failure.what} {outcome.failure.message}" if outcome.failure else outcome.void or ""


def _end_alike(one: Outcome, other: Outcome) -> bool:
    return one.failure.same_as(other.failure) if one.failure and other.failure else one.passed == other.passed


def _shared(footprint: Footprint) -> str:
    written = footprint.written or [change.path for change in footprint.changes]
    shared = [f"writes {_some(written)}"] if written else []
    shared += [f"listens on port {_some(footprint.ports)}"] if footprint.ports else []
    return " and ".join(shared)


def _some(things: Sequence[object]) -> str:
    more = f" and {len(things) - _MOST_NAMED} more" if len(things) > _MOST_NAMED else ""
    return ", ".join(map(str, things[:_MOST_NAMED])) + more
