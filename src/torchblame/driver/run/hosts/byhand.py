"""Probes that a person launches and judges. Between two of them no process of ours is running."""

import hashlib
import math
import shutil
import signal
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec import structs

from torchblame import debug_log
from torchblame.driver.run.endings import Process
from torchblame.driver.run.journal import Journal
from torchblame.driver.run.processes.supervision import Exit
from torchblame.driver.run.reading import outcome_of, read_processes
from torchblame.model.decisions.plan import Plan
from torchblame.model.errors import UsageError
from torchblame.model.failure import Ending, Failure
from torchblame.model.protocol import events
from torchblame.model.protocol.held import HeldProbe
from torchblame.model.protocol.outcome import Outcome
from torchblame.model.protocol.probing import OnlyTheWorkloadError, Request, StoppedError, Variant
from torchblame.model.protocol.spec import BOOT_FOLDER, EVENTS, SPEC, ProbeSpec, places_for

_BAD = Failure(Ending.JUDGED, "bad", message="the job was judged bad")
_ENDINGS = (events.Raised, events.RankEnded, events.CompileError, events.Void)
_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGKILL)


class ByHand:
    """Answers from the journal, and stops the search at the first request that is not in it."""

    width, seconds_left, tensors = 1, math.inf, ()

    def __init__(self, folder: Path, journal: Journal, repeat: int) -> None:
        self._folder, self._journal = folder, journal
        self._last_attempt = 1 if repeat == 1 else math.inf
        """A run may take a person a day, so the proof is repeated once, and not half a dozen times."""
        self.boot = folder / "boot"
        self.wanted: Request | None = None

    @property
    def count(self) -> int:
        return len(self._journal)

    def run(self, requests: Sequence[Request], *, hold: bool = False) -> list[Outcome]:
        plain = [Request(each.plan, int(min(each.attempt, self._last_attempt)), fresh=True) for each in requests]
        if missing := next((request for request in plain if request not in self._journal), None):
            self.wanted = self.wanted or missing
            raise StoppedError("the search was ended before it had an answer")
        return [self._journal[request] for request in plain]

    def name_of(self, variant: Variant | HeldProbe) -> str:
        raise OnlyTheWorkloadError

    def width_of(self, variant: Variant | HeldProbe) -> int:
        return 1

    def release(self, *, hold: bool = False) -> None:
        """No job is ever held."""

    def stand_by(self) -> None:
        """There is nothing that could be started early."""

    def expect(self, plan: Plan) -> None:
        """Nor anything that could be sent ahead."""

    def offer(self) -> None:
        """Makes any Python that has `boot` on its path follow the wanted plan, if there is one."""
        self.boot.mkdir(exist_ok=True)
        shutil.copy(Path(BOOT_FOLDER, "sitecustomize.py"), self.boot)
        (self.boot / SPEC).unlink(missing_ok=True)
        if self.wanted:
            (step := self._step(self.wanted)).mkdir(parents=True, exist_ok=True)
            spec = ProbeSpec(
                self.wanted.plan,
                places_for(self.wanted.plan, self._folder, step),
                str(step / EVENTS),
                debug_log=debug_log.current_path(),
            )
            (step / SPEC).write_bytes(msgspec.json.encode(spec))
            (self.boot / SPEC).symlink_to(step / SPEC)

    def record(self, is_good: bool | None) -> None:
        """Enters the person's verdict on the wanted plan. None means that it cannot be tested."""
        assert self.wanted is not None
        processes = list(_of_the_last_launch(read_processes(self._step(self.wanted) / EVENTS)))
        outcome = outcome_of(processes, Exit(0 if is_good else 1), fresh=True, ours=self._folder)
        if is_good is None:
            outcome = Outcome(void="it was skipped")
        elif not outcome.called_compile:
            raise UsageError(
                "no process with this step's setting has called torch.compile, so there is nothing to judge. "
                f"The job must keep the setting, have torchblame installed, and be able to write to {self._folder}."
            )
        elif outcome.failure and not outcome.failure.signature and outcome.failure.ending is Ending.STATUS:
            outcome = structs.replace(outcome, failure=_BAD)
        self._journal.add(self.wanted, outcome)
        self.wanted = None

    def _step(self, request: Request) -> Path:
        return self._folder / "steps" / hashlib.sha256(msgspec.json.encode(request)).hexdigest()[:12]


def _of_the_last_launch(processes: list[Process]) -> Iterator[Process]:
    """Yields a step's processes less the endings of earlier launches, since only the last was judged."""
    for index, process in enumerate(processes):
        later = [each for each in processes[index + 1 :] if (each.rank or 0) == (process.rank or 0)]
        outdated = _ENDINGS if any(each.each(events.Hooked) for each in later) else ()
        current = (event for event in process.reported if not isinstance(event, outdated))
        yield Process([event for event in current if not _is_the_persons_doing(event)])


def _is_the_persons_doing(event: events.Event) -> bool:
    """Whether the event only says that the job was stopped, as it often is once its curve has been seen."""
    is_stop = isinstance(event, events.Raised) and (event.secondhand or event.failure.what == "KeyboardInterrupt")
    return is_stop or (isinstance(event, events.RankEnded) and -event.status in _STOPS)
