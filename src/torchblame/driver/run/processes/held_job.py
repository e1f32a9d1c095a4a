"""The driver's end of a held job: sends it probes, and then lets it fail or go on."""

import os
import signal
import threading
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path

from torchblame.driver.run.processes.running import Running
from torchblame.driver.run.processes.supervision import KEPT_OUTPUT, CancelledError, Exit
from torchblame.driver.run.reading import outcome_of, read_processes
from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import Plan, Rung
from torchblame.model.failure import Ending
from torchblame.model.protocol.events import Faulted
from torchblame.model.protocol.held import HeldPart, HoldLostError
from torchblame.model.protocol.mail import TICK, Command, End, Fork, GoOn, Mailbox, Probe
from torchblame.model.protocol.outcome import Outcome

_FORK_GRACE = 120.0
"""A fork has hung if a probe takes this many seconds more than ten times what the job took to go wrong."""


class ForkFailedError(Exception):
    """The system refused a fork, or it hung, as it may if another of the job's threads had a lock at that moment."""


class HeldJob:
    """A job that is paused at a failing call and runs probes for any thread. `cleanup` ends its processes.

    A fork serves one probe after another, as the held process does, and is replaced if one brings it down.
    """

    def __init__(self, running: Running, cleanup: ExitStack, seconds: float) -> None:
        self._running, self.cleanup = running, cleanup
        self._fork_timeout = _FORK_GRACE + 10 * seconds
        self._mailboxes: dict[str, Mailbox] = {}
        self._idle_forks: defaultdict[str, list[Mailbox]] = defaultdict(list)
        self._lock, self._in_place_lock = threading.RLock(), threading.Lock()
        self._loss: str | None = None
        self._warm: set[str] = set()
        """The calls that have been probed in place."""
        self._cold: set[str] = set()
        """The forks that were made before that."""

    def holds(self, call: str) -> bool:
        with self._lock:
            return any(each.id == call for each in self._running.waiting())

    def probe(self, probe: Probe, limit: float, cancelled: threading.Event, *, fork: bool) -> Outcome:
        """Runs one probe. With `fork` that may be in a fork, and others may be running beside it."""
        call, plan = probe.subject.id, probe.spec.plan
        is_for_real = probe.subject.part is HeldPart.FRAME and plan.rung is Rung.NONE
        if in_place := is_for_real or not fork or _is_near_the_jobs_own(probe):
            with self._in_place_lock:
                if fork and not self._idle_forks[call]:  # None can be made while this process is busy.
                    self._idle_forks[call].append(self._take_fork(call))
                end = self._run(self._mailbox(call), probe, limit, cancelled, with_all_ranks=is_for_real)
                self._warm.add(call)
                if _has_faulted(probe):
                    self._lost("a kernel faulted on the GPU in a probe, which left the job's process unusable")
        else:
            end = self._run(server := self._take_fork(call), probe, limit, cancelled)
            if _has_faulted(probe):
                with suppress(HoldLostError):
                    self._send(server, End())
            else:
                self._idle_forks[call].append(server)
        events = Path(probe.spec.events)
        return outcome_of(read_processes(events), end, fresh=in_place, ours=events.parent)

    def go_on(self, call: str, cure: Plan, limit: float, cancelled: threading.Event) -> Outcome:
        """Lets the job continue under the cure, and returns when it has ended or is held again."""
        self._let_go(call, GoOn(cure))
        return self._running.wait(lambda _: limit, cancelled)

    def release(self, limit: float, cancelled: threading.Event, *, hold: bool) -> Outcome | None:
        """Lets the job fail as it would have. Returns how it ended, unless it had to be ended.

        Its handlers get all the time that a run may take, since one of them may be saving a checkpoint. With
        `hold`, a job that outlives its error may stop at a later failure.
        """
        with suppress(HoldLostError):
            failure = self._running.waiting()[0].failure if self._running.waiting() else None
            while True:
                for call in list(self._running.waiting()):
                    self._let_go(call.id, End())
                outcome = self._running.wait(lambda _: limit, cancelled)
                if hold and failure and outcome.held and not outcome.held.failure.same_as(failure):
                    return outcome
                if outcome.held is None:
                    return None if outcome.failure and outcome.failure.ending is Ending.TIMEOUT else outcome
        return None

    def _let_go(self, call: str, command: Command) -> None:
        self._send(self._mailbox(call), command)
        waiting = self._running.waiting()
        waiting[:] = [each for each in waiting if each.id != call]

    def _mailbox(self, name: str) -> Mailbox:
        assert self._running.spec.hold
        return self._mailboxes.setdefault(name, Mailbox(self._running.spec.hold, name))

    def _take_fork(self, call: str) -> Mailbox:
        """Returns an idle fork, or a new one. A cold fork, from before the first compile in place, is replaced."""
        with self._lock:
            while self._idle_forks[call]:
                server = self._idle_forks[call].pop()
                if call in self._warm and server.name in self._cold:
                    self._send(server, End())
                elif not server.status.exists():
                    return server
            self._send(self._mailbox(call), Fork(name := f"{call}-{len(self._mailboxes)}"))
            if call not in self._warm:
                self._cold.add(name)
            return self._mailbox(name)

    def _send(self, server: Mailbox, command: Command) -> None:
        with self._lock:
            if self._loss:
                raise HoldLostError(self._loss)
            server.send(command)

    def _run(
        self, server: Mailbox, probe: Probe, limit: float, cancelled: threading.Event, *, with_all_ranks: bool = False
    ) -> Exit:
        """Runs the probe in `server`. `with_all_ranks` runs it in every held rank, as a real call may communicate."""
        holder, started = self._mailbox(probe.subject.id), time.monotonic()
        status, asked = probe.file(server.name, "status"), {holder.name}
        self._send(server, probe)
        while not (ending := next(filter(Path.exists, (status, server.status)), None)):
            if cancelled.is_set():
                raise CancelledError
            if server is holder and time.monotonic() > started + limit:
                raise self._lost(f"a probe in the job's own process had no end after {limit:g} s")
            if server is not holder and time.monotonic() > started + min(limit, self._fork_timeout):
                with suppress(ProcessLookupError, FileNotFoundError):
                    os.kill(int(server.pid.read_bytes()), signal.SIGKILL)
                raise ForkFailedError
            with self._lock:
                if not holder.is_attended() and not status.exists():
                    raise self._lost("the job's process ended while it was held")
                for other in self._running.waiting() if with_all_ranks else ():
                    if other.has_frame and other.id not in asked:
                        asked.add(other.id)
                        self._send(self._mailbox(other.id), probe)
            time.sleep(TICK)
        if not ending.read_bytes():
            raise ForkFailedError
        printed = probe.file(server.name, "output")
        output = printed.read_bytes()[-KEPT_OUTPUT:].decode(errors="replace") if printed.exists() else ""
        return Exit(int(ending.read_bytes()), seconds=time.monotonic() - started, output=output)

    def _lost(self, reason: str) -> HoldLostError:
        self._loss = self._loss or reason
        return HoldLostError(self._loss)


def _has_faulted(probe: Probe) -> bool:
    return any(process.each(Faulted) for process in read_processes(Path(probe.spec.events)))


def _is_near_the_jobs_own(probe: Probe) -> bool:
    """Whether the probe compiles as the job did, less a few decisions. The job survived that, so no fork is needed."""
    plan = probe.spec.plan
    return plan.rung is Rung.FULL and not (plan.closed or probe.subject.window or plan.touches([Kind.SETTING]))
