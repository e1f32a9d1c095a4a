"""Turns how a process ended, and the events it left, into an outcome."""

import os
import signal
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from torchblame.model import events
from torchblame.model.comparison import Tally
from torchblame.model.decision import Decision
from torchblame.model.events import Event
from torchblame.model.failure import Ending, Failure
from torchblame.model.mismatch import Coverage
from torchblame.model.outcome import Footprint, Outcome
from torchblame.model.source import Owner, owner
from torchblame.probes.process import Exit

E = TypeVar("E")

CANNOT_TEST = 125
"""The exit status with which a script says that this run proves nothing, as for `git bisect run`."""
_HOUSEKEEPING = {"__pycache__", ".pytest_cache", ".locks", "precompiled_headers"}
_decoder: msgspec.json.Decoder[Event] = msgspec.json.Decoder(Event)


def read_events(path: Path) -> list[Event]:
    return list(_decoded(path.read_bytes().splitlines())) if path.exists() else []


def _decoded(lines: Iterable[bytes]) -> Iterator[Event]:
    for line in lines:
        with suppress(msgspec.DecodeError):  # The process may have died in the middle of a line.
            yield _decoder.decode(line)


def outcome_of(told: list[Event], end: Exit, *, fresh: bool, ours: Path) -> Outcome:
    """`ours` is the output folder: files written there are not the script's doing."""

    def each(kind: type[E]) -> list[E]:
        return list(dict.fromkeys(event for event in told if isinstance(event, kind)))

    decisions: dict[str, Decision] = {}
    for event in told:
        if isinstance(event, events.Met):
            decisions[event.decision.id] = event.decision
        elif isinstance(event, events.Withdrawn):
            decisions.pop(event.id, None)

    tallies = {event.process: event.tally for event in told if isinstance(event, events.Compared)}
    tally = sum(tallies.values(), Tally()) if tallies else None
    wrong = Failure.of(tally.fault) if tally and tally.fault else None
    void = next((event.reason for event in each(events.Void)), None if wrong else _cannot_tell(end))
    compile_errors = [event.failure for event in each(events.CompileError)]
    coverages = [event.coverage for event in told if isinstance(event, events.Crosschecked)]
    return Outcome(
        failure=None if void else wrong or _failure(end, told, compile_errors),
        void=void,
        decisions=tuple(decisions.values()),
        refused=tuple(event.id for event in each(events.Refused)),
        last_decision=next(reversed(decisions), None),
        called_compile=bool(each(events.Hooked)),
        backends=tuple(dict.fromkeys(event.backend for event in each(events.GraphSeen))),
        devices=tuple(sorted({device for event in each(events.GraphSeen) for device in event.devices})),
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
        kernels=tuple(event.kernel for event in each(events.KernelRan)),
        samples=next((event.samples for event in told if isinstance(event, events.Sampled)), {}),
        call_seconds=next((event.seconds for event in each(events.Timed)), None),
        footprint=Footprint(
            written=tuple(event.path for event in each(events.Wrote) if _is_the_scripts(Path(event.path), ours)),
            ports=tuple(sorted({*end.ports, *(event.port for event in each(events.Listened))})),
            memory=end.memory,
            imported=tuple(sorted({path for event in each(events.Imported) for path in event.paths})),
        ),
        torch=next((event.torch for event in each(events.Hooked)), None),
        fresh=fresh,
        seconds=round(end.seconds, 2),
        output=end.output,
    )


def _cannot_tell(end: Exit) -> str | None:
    if end.timed_out:
        return None
    if end.status is None:
        return "the process was lost"
    if end.status in (-signal.SIGKILL, 128 + signal.SIGKILL):
        return "the process was killed from outside, perhaps for lack of memory"
    return (
        f"the script exited with status {CANNOT_TEST}, which means 'cannot test'" if end.status == CANNOT_TEST else None
    )


def _failure(end: Exit, told: list[Event], compile_errors: list[Failure]) -> Failure | None:
    compiling = sum(1 if event.busy else -1 for event in told if isinstance(event, events.Compiling)) > 0
    if end.timed_out:
        return Failure(Ending.TIMEOUT, f"{end.limit:g} s", compiling=compiling)
    if not end.status:
        return None
    if end.status < 0:
        known = {number.value: number.name for number in signal.Signals}
        return Failure(Ending.SIGNAL, known.get(-end.status, f"signal {-end.status}"), compiling=compiling)
    if raised := next((event.failure for event in told if isinstance(event, events.Raised)), None):
        return raised
    # The script caught its exception. Without this, a plan that broke the compiler would look like any failure.
    if compile_errors:
        error = compile_errors[-1]
        return Failure(
            Ending.STATUS, str(end.status), error.signature, f"{error.what}: {error.message}", error.source, True
        )
    return Failure(Ending.STATUS, str(end.status), compiling=compiling)


def _is_the_scripts(path: Path, ours: Path) -> bool:
    if not path.is_file() or path.is_relative_to(ours) or path.suffix == ".lock":
        return False
    if path.parts[1] in ("dev", "proc", "sys") or _HOUSEKEEPING & set(path.parts):
        return False
    in_temporary = os.path.relpath(path, tempfile.gettempdir())
    return not in_temporary.startswith("torchinductor_") and owner(str(path)) is not Owner.GENERATED
