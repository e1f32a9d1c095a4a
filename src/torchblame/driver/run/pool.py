"""Runs batches of probes side by side on the hosts, and records each outcome in the journal."""

import hashlib
import math
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path

import msgspec
from msgspec import structs

from torchblame.debug_log import log
from torchblame.driver.run.allowance import Allowance, Limits
from torchblame.driver.run.folder import Folder
from torchblame.driver.run.hosts import Host
from torchblame.driver.run.hosts.held import SMALL_CALL, InHeldJob
from torchblame.driver.run.hosts.local import OnThisMachine
from torchblame.driver.run.journal import Journal
from torchblame.driver.run.news import News
from torchblame.driver.run.preflight import check_first_run
from torchblame.driver.run.processes.launcher import Launcher
from torchblame.model.decisions.plan import AS_IT_IS, COMPARED, Plan
from torchblame.model.failure import Ending
from torchblame.model.files.changes import named
from torchblame.model.programs import capture
from torchblame.model.protocol.held import HeldPart, HeldProbe
from torchblame.model.protocol.outcome import Footprint, Outcome, Shortage
from torchblame.model.protocol.probing import HELD, Progress, RefusedError, Request, StoppedError, Variant

_FIRST = Request(AS_IT_IS, fresh=True), Request(COMPARED, fresh=True)
_AGAIN = (
    "The job will now be started again, perhaps many times. Each start finds your files as the first did, "
    "but whatever it sends elsewhere it will send each time."
)
_MOST_TRIES, _MOST_NAMED = 3, 5
_LEAST_ROOM = 64 << 10


class Pool:
    """The prober of a search that torchblame runs itself.

    `tensors` are those of a capture from elsewhere. One that the script's first run leaves goes to `folder`.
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
        self._launcher, self._journal, self._progress, self._consent = launcher, journal, progress, consent
        self._folder, self.tensors = folder, (str(tensors or folder.capture / capture.TENSORS),)
        self._deadline = math.inf if limits.budget is None else time.monotonic() + limits.budget
        self.allowance, self._news = Allowance(limits), News(progress, echo=limits.goes_on)
        self._held = InHeldJob(launcher, self.allowance, self._news)
        self._local = OnThisMachine(launcher, self.allowance, self._news, folder)
        self.cluster: Host | None = None
        self._subjects: dict[str, Variant | HeldProbe] = {"": Variant()}
        self._allowed: set[str] = set()
        self._shared, self._has_restarted = "", False
        self._stand_by_later: Callable[[], None] | None = None

    @property
    def _hosts(self) -> list[Host]:
        return [self._held, *filter(None, [self.cluster]), self._local]

    @property
    def width(self) -> int:
        return self.width_of(Variant())

    @property
    def count(self) -> int:
        return len(self._journal)

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def name_of(self, variant: Variant | HeldProbe) -> str:
        if isinstance(variant, HeldProbe):
            name = HELD + hashlib.sha256(msgspec.json.encode(variant)).hexdigest()[:12]
        else:
            name = self._launcher.add(variant)
        self._subjects[name] = variant
        return name

    def width_of(self, variant: Variant | HeldProbe) -> int:
        return self._host_for(variant, fresh=False).width(variant)

    def stand_by(self) -> None:
        first = self.allowance.first
        if not first or not first.footprint.is_traceless or first.gpus or self.allowance.width_on(first.devices) == 1:
            return
        if first.held and first.held.input_bytes > SMALL_CALL:
            return
        # A search in forks of the warm parent needs a check that is no such fork. One in the held job does not.
        fresh = first.held is None or first.footprint.sets_environment
        start = partial(self._launcher.stand_by, watch_footprint=not self.allowance.knows_footprint, fresh=fresh)
        self._held.keeps_warm_parent = True
        if first.held and first.held.failure.ending is not Ending.WRONG:
            self._stand_by_later = start  # The job has its handlers still to run, and those may write files.
        else:
            start()

    def expect(self, plan: Plan) -> None:
        self._launcher.expect(plan, self.allowance.usual_timeout)

    def release(self, *, hold: bool = False) -> Outcome | None:
        self._launcher.cancelled.clear()
        with self._news.muted():
            outcome = self._launcher.release(self.allowance.usual_timeout, hold=hold)
        if outcome:
            self._held.learn_from(outcome)
        return outcome

    def _host_for(self, subject: Variant | HeldProbe, *, fresh: bool) -> Host:
        return next(host for host in self._hosts if host.takes(subject, fresh=fresh))

    def run(self, requests: Sequence[Request], *, hold: bool = False) -> list[Outcome]:
        if missing := [request for request in dict.fromkeys(requests) if request not in self._journal]:
            starved = self._run_all(missing, hold, last_try=False)
            if starved and not self.allowance.is_crowded and not self.cluster:
                self.allowance.is_crowded = True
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
        self._held.learn_from(outcome)
        allowance = self.allowance
        if allowance.first is None and request in _FIRST:
            allowance.first = outcome
            check_first_run(outcome)
        if allowance.first and allowance.wants_footprint(request):
            self._shared = _shared(outcome.footprint)
            # A run that failed has not shown what the rest of the script does.
            allowance.knows_footprint = bool(self._shared) or outcome.passed
            allowance.may_overlap = outcome.passed and not self._shared

    def _run_all(self, requests: list[Request], hold: bool, *, last_try: bool) -> list[Request]:
        """Runs the requests. Returns those that the machine spoilt, which are recorded only at the last try."""
        left, subjects = self.seconds_left, [self._subjects[request.variant] for request in requests]
        variants = [subject for subject in subjects if isinstance(subject, Variant)]
        self._launcher.cancelled.clear()
        if self.allowance.first and any(not variant.script or variant.is_the_job for variant in variants):
            self._before_another_start(self.allowance.first, is_one_of_many=not hold)
        self._local.share_out(variants)
        with ThreadPoolExecutor(min(map(self.width_of, subjects))) as threads:
            try:
                futures = [threads.submit(self._run_one, request, hold, last_try) for request in requests if left > 0]
                done, waiting = wait(futures, timeout=min(left, threading.TIMEOUT_MAX), return_when=FIRST_EXCEPTION)
                for future in done:
                    future.result()
                if waiting or not futures:
                    raise StoppedError("the time budget ran out")
            except BaseException:
                self._launcher.cancelled.set()
                threads.shutdown(cancel_futures=True)
                raise
        return [request for request in requests if request not in self._journal]

    def _before_another_start(self, first: Outcome, *, is_one_of_many: bool) -> None:
        """Ends the job that is held, and makes sure that the next start can do the user's files no harm."""
        self.release()
        files = self._launcher.files
        if paths := tuple(path for path in (files.obstacles() if files else ()) if path not in self._allowed):
            if not self._consent(paths):
                raise RefusedError(f"the job must be started again, which may change {named(paths)} for good")
            self._allowed.update(paths)
        start, self._stand_by_later = self._stand_by_later, None
        if start and not is_one_of_many:
            start()
        if is_one_of_many and not self._has_restarted:
            self._has_restarted = True
            logs = files.scratch_logs(first.footprint.written) if files else ()
            self._progress.tell(_AGAIN + (f" It also adds to {named(log.path for log in logs)}." if logs else ""))
        if is_one_of_many and self._shared:
            self._progress.tell(f"The script {self._shared}, so probes will run one at a time.")
            self._shared = ""

    def _run_one(self, request: Request, hold: bool, last_try: bool) -> None:
        subject = self._subjects[request.variant]
        host = self._host_for(subject, fresh=request.fresh)
        try:
            outcome = host.run(request, subject, hold=hold and self.cluster is None)
            ending = outcome.void or outcome.failure or "passes"
            log.debug("%s, %.1f s: %s: %s", type(host).__name__, outcome.seconds, request, ending)
            if Shortage.DISK in outcome.shortages:
                raise StoppedError("the disk is full")
            with tempfile.TemporaryFile(dir=self._folder.scratch) as room:
                room.write(bytes(_LEAST_ROOM))  # Without it, be it for a quota, events may have been lost.
            went_on = isinstance(subject, HeldProbe) and subject.part is HeldPart.REST
            if last_try or went_on or not self._was_starved(outcome):
                self._journal.add(request, outcome)
        except OSError as error:
            raise StoppedError(f"a probe could not be run or recorded: {error.strerror or error}") from error
        self._progress.probed(self.count)

    def _was_starved(self, outcome: Outcome) -> bool:
        """Whether the machine spoilt the probe. Running out of memory may also be the very failure that is chased."""
        first = self.allowance.first
        is_news = first is not None and Shortage.MEMORY in set(outcome.shortages) - set(first.shortages)
        return not outcome.held and (outcome.is_spoilt or is_news)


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
