"""How a probe ended. In a job of several processes one failure brings on others, and only the first says why."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from msgspec.structs import replace

from torchblame.driver.run.processes.supervision import Exit
from torchblame.model.failure import Ending, Failure
from torchblame.model.protocol import events
from torchblame.model.protocol.events import Event
from torchblame.model.protocol.spec import CANNOT_TEST

E = TypeVar("E")

LOST, KILLED = "the process was lost", "the process was killed from outside, perhaps for lack of memory"
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)
_ABORTED = (-signal.SIGABRT, 128 + signal.SIGABRT)


@dataclass
class Process:
    """The events of one process."""

    reported: list[Event]

    def each(self, kind: type[E]) -> list[E]:
        return [event for event in self.reported if isinstance(event, kind)]

    @property
    def rank(self) -> int | None:
        return next((event.rank for event in self.each(events.Ranked)), None)

    @property
    def is_compiling(self) -> bool:
        return sum(1 if event.busy else -1 for event in self.each(events.Compiling)) > 0


def ending_of(processes: Sequence[Process], end: Exit) -> Failure | str | None:
    """Returns the failure, or the reason why the run proves nothing, or None for a pass."""
    if void := next((event.reason for process in processes for event in process.each(events.Void)), None):
        return void
    if faults := [(e.tally.fault, p) for p in processes for e in p.each(events.Compared) if e.tally.fault]:
        return _with_ranks(Failure.of(faults[0][0]), [process for _, process in faults])
    if faulted := [(e.failure, p) for p in processes for e in p.each(events.Faulted)]:
        placed = next((failure for failure, _ in faulted if failure.source), faulted[0][0])
        return _with_ranks(placed, [process for _, process in faulted])
    ended = {event.rank: event.status for process in processes for event in process.each(events.RankEnded)}
    # torch aborts if CUDA's error reaches a destructor or NCCL's watchdog. Only what it printed then says why.
    if end.device_fault and not {end.status, *ended.values()}.isdisjoint(_ABORTED):
        return end.device_fault
    if end.timed_out:
        return _hang(processes, end.limit)
    if end.status is None:
        return LOST
    if end.status == 0:
        return next((event.failure for process in processes for event in process.each(events.Departed)), None)
    if end.status < 0 or _void_reason(end.status):
        return _by_status(end.status, processes)

    raised = sorted(((e, p) for p in processes for e in p.each(events.Raised)), key=lambda pair: pair[0].at)
    crashed = [rank for rank, status in ended.items() if status < 0 and -status not in _FROM_OUTSIDE]
    if not crashed and (own := next(((e, p) for e, p in raised if not e.secondhand), None)):
        return _with_ranks(own[0].failure, [own[1]])
    if not crashed and any(process.each(events.Sufficed) for process in processes):
        return None  # The other ranks and the launcher fail only because one rank stopped early, on purpose.
    # A launcher ends the remaining ranks with SIGTERM.
    ranks_that_raised = {process.rank for _, process in raised}
    silent = [rank for rank, status in ended.items() if status != -signal.SIGTERM and rank not in ranks_that_raised]
    if (rank := next(iter(crashed or silent), None)) is not None:
        ending = _by_status(ended[rank], [process for process in processes if process.rank == rank])
        return replace(ending, ranks=(rank,)) if isinstance(ending, Failure) else ending
    if set(ended.values()) == {-signal.SIGTERM}:
        return KILLED
    return _with_ranks(raised[0][0].failure, [raised[0][1]]) if raised else _by_status(end.status, processes)


def _hang(processes: Sequence[Process], limit: float) -> Failure:
    compiling = [process for process in processes if process.is_compiling]
    waiting = {process.rank for process in processes if process.each(events.Waiting)}
    awaited = [process for process in processes if waiting and process.rank not in waiting]
    return _with_ranks(Failure(Ending.TIMEOUT, f"{limit:g} s", compiling=bool(compiling)), compiling or awaited)


def _void_reason(status: int) -> str | None:
    if any(status in (-number, 128 + number) for number in _FROM_OUTSIDE):
        return KILLED
    return f"the script exited with status {CANNOT_TEST}, which means 'cannot test'" if status == CANNOT_TEST else None


def _by_status(status: int, processes: Sequence[Process]) -> Failure | str:
    if reason := _void_reason(status):
        return reason
    compiling = any(process.is_compiling for process in processes)
    if status < 0:
        known = {number.value: number.name for number in signal.Signals}
        return Failure(Ending.SIGNAL, known.get(-status, f"signal {-status}"), compiling=compiling)
    # The script caught its exception. Without this, a plan that broke the compiler would look like any failure.
    if errors := [event.failure for process in processes for event in process.each(events.CompileError)]:
        error = errors[-1]
        message = f"{error.what}: {error.message}"
        return replace(error, ending=Ending.STATUS, what=str(status), message=message, limit=None)
    return Failure(Ending.STATUS, str(status), compiling=compiling)


def _with_ranks(failure: Failure, processes: Sequence[Process]) -> Failure:
    return replace(failure, ranks=tuple(sorted({p.rank for p in processes if p.rank is not None})))
