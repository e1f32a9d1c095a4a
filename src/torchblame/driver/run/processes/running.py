"""One run of a script, followed while it goes on: what it prints, what goes wrong in it, and where it is held."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from msgspec import structs

from torchblame.driver.run.processes.supervision import CancelledError, Child, Limit, Supervision
from torchblame.driver.run.reading import EventTail, outcome_of, read_processes
from torchblame.model.protocol import events
from torchblame.model.protocol.held import HeldCall
from torchblame.model.protocol.outcome import Outcome
from torchblame.model.protocol.spec import ProbeSpec

_TIME_TO_SAVE = 120.0


@dataclass(frozen=True)
class Listener:
    """Callbacks for a run's output and failures, as they happen."""

    printed: Callable[[bytes], None] = lambda chunk: None
    noticed: Callable[[events.Noticed], None] = lambda event: None


class Running:
    def __init__(
        self, child: Child, output: int, spec: ProbeSpec, listener: Listener, *, fresh: bool, scratch: Path
    ) -> None:
        self.spec, self._listener, self._fresh, self._scratch = spec, listener, fresh, scratch
        self.supervision = Supervision(child, output, listener.printed, measure=spec.watch_footprint)
        self._tail = EventTail(Path(spec.events))
        self._waiting: list[HeldCall] = []

    def waiting(self) -> list[HeldCall]:
        """Returns the live list of the calls at which the run is held. Whoever releases a call removes it."""
        for event in self._tail.new_events() if self.spec.hold or self.spec.watch_footprint else ():
            if isinstance(event, events.Noticed):
                self._listener.noticed(event)
            elif isinstance(event, events.Holding):
                self._waiting.append(event.call)
        return self._waiting

    def wait(self, limit: Limit, cancelled: threading.Event) -> Outcome:
        """Returns when the run has ended, or when one of its processes is held."""
        try:
            end = self.supervision.wait(limit, cancelled, lambda: bool(self.waiting()))
        except CancelledError:
            if self.spec.goes_on:  # It is the user's real run, and may want to save its work.
                self.supervision.interrupt(_TIME_TO_SAVE)
            raise
        waiting, processes = self.waiting(), read_processes(Path(self.spec.events))
        outcome = outcome_of(processes, end or self.supervision.so_far(1), fresh=self._fresh, ours=self._scratch)
        if end:
            return outcome
        holder = next(each for each in processes if events.Holding(waiting[0]) in each.reported)
        failure = structs.replace(waiting[0].failure, ranks=() if holder.rank is None else (holder.rank,))
        faulty = [event.tally for event in holder.each(events.Compared) if event.tally.fault]
        tally = structs.replace(outcome.tally, fault=faulty[-1].fault) if outcome.tally and faulty else outcome.tally
        return structs.replace(outcome, failure=failure, void=None, held=waiting[0], tally=tally)
