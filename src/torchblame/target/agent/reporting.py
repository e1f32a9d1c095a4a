"""Writes the probe's events to a file, including how the process ends."""

import os
import sys
import threading
import time
from collections.abc import Callable

import msgspec

from torchblame.debug_log import log
from torchblame.model.protocol.events import Event, Faulted, Raised, Ranked, RankEnded, Void, Waiting
from torchblame.target import ranks
from torchblame.target.errors import device
from torchblame.target.failures import describe, is_ours, shortages

Emit = Callable[[Event], None]

_PATIENCE = 30.0
"""Seconds for which a process that is ending waits for its kernels. One may be stuck waiting for another rank."""

_files: dict[tuple[str, int], str] = {}
_ranked: set[str] = set()


def appender(path: str) -> Emit:
    """Returns an `Emit` that gives each process its own file beside `path`, so that ranks can be told apart."""

    def emit(event: Event) -> None:
        file = _files.setdefault((path, os.getpid()), f"{path}.{time.time_ns()}-{os.getpid()}")
        events = [event]
        if file not in _ranked and (place := ranks.rank_and_size()):
            _ranked.add(file)
            events.insert(0, Ranked(place[0]))
        # Opened anew each time, since the script may fork, or close descriptors that it does not own.
        descriptor = os.open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            os.write(descriptor, b"".join(msgspec.json.encode(each) + b"\n" for each in events))
        finally:
            os.close(descriptor)

    return emit


def report_spawned_exception(emit: Emit, error: BaseException) -> None:
    """Reports an error that torch's launcher is about to catch, and leaves it for the exit handlers as Python would."""
    sys.last_value = error
    report_exception(emit, error)


def report_last_exception(emit: Emit) -> None:
    # Python sets this whichever exception hook the script has installed.
    if isinstance(error := getattr(sys, "last_value", None), BaseException):
        report_exception(emit, error)


def report_exception(emit: Emit, error: BaseException) -> None:
    failure = describe(error)
    for event in shortages(error):
        emit(event)
    if is_ours(error):
        log.debug("torchblame's own error ended the process.", exc_info=error)
        emit(Void(f"torchblame itself raised {failure}"))
        return
    if failure.on_device:
        emit(Faulted(failure))
    emit(Raised(failure, time.time(), ranks.is_secondhand(error)))
    for rank, status in ranks.ended_ranks(error).items():
        emit(RankEnded(rank, status))


def report_device(emit: Emit) -> None:
    """Reports a fault on the GPU that nothing has raised yet, or whose error has been swallowed."""
    if failure := device.fault(_PATIENCE):
        emit(Faulted(failure))


def report_waiting(emit: Emit, deadline: float) -> None:
    """Reports at the deadline whether this rank is waiting for others. The rank that hangs may be unable to report."""
    thread = threading.get_ident()

    def look() -> None:
        if (frame := sys._current_frames().get(thread)) and ranks.is_waiting(frame):
            emit(Waiting())

    timer = threading.Timer(min(max(deadline - time.time(), 0), threading.TIMEOUT_MAX), look)
    timer.daemon = True
    timer.start()
