"""Watches one probe's processes until they end or their time is up, and leaves none behind."""

import os
import select
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

import psutil

KEPT_OUTPUT = 4000
_TICK, _SURVEY, _HEAD_COUNT = 0.02, 0.5, 2.0


Limit = Callable[[float], float]
"""Is given the seconds that a probe has run, and returns how many it may run in all."""


class Child(Protocol):
    """A process that leads its own process group."""

    pid: int

    def poll(self) -> int | None: ...


class LostError(Exception):
    """There is no way to learn how a child ended."""


class CancelledError(Exception):
    """The run is stopping, so this probe was ended early and has no outcome."""


@dataclass(frozen=True)
class Exit:
    status: int | None
    """Negative for a signal, and None if it is not known."""
    timed_out: bool = False
    limit: float = 0.0
    seconds: float = 0.0
    output: str = ""
    ports: frozenset[int] = frozenset()
    memory: int = 0
    cores: float = 0.0


def spawn(argv: Sequence[str], environment: Mapping[str, str], cwd: str, input: int, output: int) -> Child:
    return subprocess.Popen(
        argv, env=environment, cwd=cwd, stdin=input, stdout=output, stderr=output, start_new_session=True
    )


def supervise(child: Child, output: int, limit: Limit, cancelled: threading.Event, *, closely: bool) -> Exit:
    """`output` is the reading end of the child's output. Only its tail is kept, however much there is.

    Ports, memory and CPU time are noted only when it is watched `closely`.
    """
    started, surveyed = time.monotonic(), 0.0
    tail, is_open = b"", True
    family = _Family(child.pid)
    status, timed_out = None, False
    try:
        while (status := child.poll()) is None and not timed_out:
            if cancelled.is_set():
                raise CancelledError
            if select.select([output] if is_open else [], [], [], _TICK if is_open else _TICK / 5)[0]:
                chunk = os.read(output, 1 << 20)
                tail, is_open = (tail + chunk[-KEPT_OUTPUT:])[-KEPT_OUTPUT:], bool(chunk)
            if (elapsed := time.monotonic() - started) - surveyed > (_SURVEY if closely else _HEAD_COUNT):
                family.find_members()
                if closely:
                    family.survey()
                surveyed = elapsed
            timed_out = elapsed > limit(elapsed)
    except LostError:
        status = None
    finally:
        family.kill()
        if isinstance(child, subprocess.Popen):
            child.wait()
    seconds = time.monotonic() - started
    if is_open and select.select([output], [], [], 0)[0]:
        tail = (tail + os.read(output, 1 << 20))[-KEPT_OUTPUT:]
    text = tail.decode(errors="replace")
    ports, cores = frozenset(family.ports), round(sum(family.cpu_seconds.values()) / seconds, 1)
    return Exit(status, timed_out and status is None, limit(seconds), seconds, text, ports, family.memory, cores)


class _Family:
    """A process and its descendants, including those that have left its process group."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.members: set[psutil.Process] = set()
        self.ports: set[int] = set()
        self.memory = 0
        self.cpu_seconds: dict[int, float] = {}
        with suppress(psutil.Error):
            self.members.add(psutil.Process(pid))

    def survey(self) -> None:
        memory = 0
        for process in self.members:
            with suppress(psutil.Error):
                memory += process.memory_info().rss
                self.cpu_seconds[process.pid] = sum(process.cpu_times()[:2])
                listening = (c for c in process.net_connections("tcp") if c.status == psutil.CONN_LISTEN)
                self.ports.update(connection.laddr.port for connection in listening)
        self.memory = max(self.memory, memory)

    def kill(self) -> None:
        self.find_members()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        for process in self.members:
            with suppress(psutil.Error):  # psutil checks that the id has not been given to another process.
                process.kill()

    def find_members(self) -> None:
        self.members = {process for process in self.members if process.is_running()}
        covered: set[psutil.Process] = set()
        for process in sorted(self.members, key=lambda process: process.pid != self.pid):
            if process not in covered:
                with suppress(psutil.Error):
                    covered.update(process.children(recursive=True))
        self.members |= covered
