"""Turns how a process ended, and the events it left, into an outcome."""

import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from torchblame.driver.run.endings import KILLED, LOST, Process, ending_of
from torchblame.driver.run.processes.supervision import Exit
from torchblame.model.checks.comparison import Tally
from torchblame.model.checks.mismatch import Coverage
from torchblame.model.decisions.decision import Decision
from torchblame.model.failure import Failure
from torchblame.model.protocol import events
from torchblame.model.protocol.events import DECODER, Event
from torchblame.model.protocol.outcome import Footprint, Outcome
from torchblame.model.results import STATE
from torchblame.model.source import Owner, owner

E = TypeVar("E")

_HOUSEKEEPING = {STATE, "__pycache__", ".pytest_cache", ".locks", "precompiled_headers"}
_OF_A_FAILURE = (events.Compared, events.CompileError, events.Holding, events.RanOut)


def read_processes(path: Path) -> list[Process]:
    """Returns the events of each process in turn: by rank, and otherwise in the order of their first events."""
    files = sorted(path.parent.glob(f"{path.name}*"))
    processes = [Process(_since_the_last_cure(list(_decoded(file.read_bytes().splitlines())))) for file in files]
    return sorted(processes, key=lambda process: process.rank or 0)


class EventTail:
    """Reads the events of a run that is still going on."""

    def __init__(self, path: Path) -> None:
        self._path, self._offsets = path, Counter[Path]()

    def new_events(self) -> Iterator[Event]:
        """Yields the events that have been written since the last call."""
        for file in sorted(self._path.parent.glob(f"{self._path.name}*")):
            if file.stat().st_size > self._offsets[file]:
                with file.open("rb") as content:
                    content.seek(self._offsets[file])
                    whole_lines = b"".join(content.read().rpartition(b"\n")[:2])
                self._offsets[file] += len(whole_lines)
                yield from _decoded(whole_lines.splitlines())


def _since_the_last_cure(run_events: list[Event]) -> list[Event]:
    """Drops the events of the failures that a process was cured of and went on from."""
    last = max((index for index, event in enumerate(run_events) if isinstance(event, events.WentOn)), default=0)
    return [*(event for event in run_events[:last] if not isinstance(event, _OF_A_FAILURE)), *run_events[last:]]


def _decoded(lines: Iterable[bytes]) -> Iterator[Event]:
    for line in lines:
        with suppress(msgspec.DecodeError):  # The process may have died in the middle of a line.
            yield DECODER.decode(line)


def outcome_of(processes: Sequence[Process], end: Exit, *, fresh: bool, ours: Path) -> Outcome:
    """Returns the outcome of a run. Files in `ours`, which is torchblame's folder, do not count as the script's."""
    run_events = [event for process in processes for event in process.reported]

    def each(kind: type[E]) -> list[E]:
        return list(dict.fromkeys(event for event in run_events if isinstance(event, kind)))

    ending = ending_of(processes, end)
    failure = ending if isinstance(ending, Failure) else None
    decisions = {id: decision for process in processes for id, decision in _decisions(process).items()}
    failed = [process for process in processes if failure and process.rank in failure.ranks]
    last = next(filter(None, map(_decisions, failed)), decisions)

    tallies = {event.process: event.tally for event in run_events if isinstance(event, events.Compared)}
    tally = sum(tallies.values(), Tally()) if tallies else None
    compile_errors = [event.failure for event in each(events.CompileError)]
    coverages = [event.coverage for event in run_events if isinstance(event, events.Crosschecked)]
    return Outcome(
        failure=failure,
        void=ending if isinstance(ending, str) else None,
        is_spoilt=ending in (KILLED, LOST),
        shortages=tuple(event.shortage for event in each(events.RanOut)) if ending else (),
        decisions=tuple(decisions.values()),
        refused=tuple(event.id for event in each(events.Refused)),
        last_decision=next(reversed(last), None),
        called_compile=bool(each(events.Hooked)),
        front_ends=tuple(event.front_end for event in each(events.Entered)),
        loaded=tuple(event.foreign for event in each(events.Loaded)),
        doubts=tuple(dict.fromkeys((event.reason, event.advice) for event in each(events.Doubt))),
        uncompared=tuple(dict.fromkeys(event.uncompared for event in each(events.Doubt) if event.uncompared)),
        backends=tuple(dict.fromkeys(event.backend for event in each(events.GraphSeen))),
        devices=tuple(sorted({device for event in each(events.GraphSeen) for device in event.devices})),
        gpus=max((event.gpus for event in each(events.GraphSeen)), default=0),
        used_aot_autograd=bool(each(events.Traced)),
        fallbacks=(
            *(event.reason for event in each(events.FellBack)),
            *dict.fromkeys(f"the compiler raised {error.what}" for error in compile_errors),
        ),
        unavailable=tuple(event.what for event in each(events.Unavailable)),
        notes=tuple(event.text for event in each(events.Note)),
        flows=tuple(event.flow for event in each(events.Flowed)),
        mismatches=tuple({event.mismatch.site: event.mismatch for event in each(events.Mismatched)}.values()),
        coverage=sum(coverages, Coverage()) if coverages else None,
        tally=tally,
        fatal_call=next((event.call for event in each(events.Faulted) if event.call), None),
        kernels=tuple(event.kernel for event in each(events.KernelRan)),
        samples=next((event.samples for event in run_events if isinstance(event, events.Sampled)), {}),
        call_seconds=next((event.seconds for event in each(events.Timed)), None),
        was_busy=any(event.was_busy for event in each(events.Timed)),
        footprint=Footprint(
            written=tuple(event.path for event in each(events.Wrote) if _is_the_scripts(Path(event.path), ours)),
            ports=tuple(sorted({*end.ports, *(event.port for event in each(events.Listened))})),
            memory=end.memory,
            imported=tuple(sorted({path for event in each(events.Imported) for path in event.paths})),
            read=tuple(event.path for event in each(events.Read) if _is_the_scripts(Path(event.path), ours)),
            cores=end.cores,
            connects=bool(each(events.Connected)),
            sets_environment=bool(each(events.SetEnvironment)),
        ),
        torch=next((event.torch for event in each(events.Hooked)), None),
        fresh=fresh,
        seconds=round(end.seconds, 2),
        output=end.output,
    )


def _decisions(process: Process) -> dict[str, Decision]:
    decisions: dict[str, Decision] = {}
    for event in process.reported:
        if isinstance(event, events.Met):
            decisions[event.decision.id] = event.decision
        elif isinstance(event, events.Withdrawn):
            decisions.pop(event.id, None)
    return decisions


def _is_the_scripts(path: Path, ours: Path) -> bool:
    if not path.is_file() or path.resolve().is_relative_to(ours.resolve()) or path.suffix == ".lock":
        return False
    if path.parts[1] in ("dev", "proc", "sys") or _HOUSEKEEPING & set(path.parts):
        return False
    in_temporary = os.path.relpath(path, tempfile.gettempdir())
    return not in_temporary.startswith("torchinductor_") and owner(str(path)) is not Owner.GENERATED
