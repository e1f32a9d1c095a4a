"""Watches one probe's processes until they end or their time is up, and leaves none behind."""

import os
import select
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol

import psutil

from torchblame.model.failure import Failure

KEPT_OUTPUT = 4000
_TICK, _MEASURE_EVERY, _LIST_EVERY = 0.02, 0.5, 2.0

Limit = Callable[[float], float]
"""A function from the seconds that a probe has run to the seconds that it may run in all."""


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
    device_fault: Failure | None = None
    """The first fault on the GPU that its output tells of. C++ tracebacks soon push that out of the tail."""


def spawn(argv: Sequence[str], environment: Mapping[str, str], cwd: str, input: int, output: int) -> Child:
    return subprocess.Popen(
        argv, env=environment, cwd=cwd, stdin=input, stdout=output, stderr=output, start_new_session=True
    )


class Supervision:
    """Watches a child, over one call of `wait` or several. `output` is the read end of its output, whose tail is kept.

    Ports, memory and CPU time are noted only with `measure`.
    """

    def __init__(self, child: Child, output: int, on_output: Callable[[bytes], None], *, measure: bool) -> None:
        self._child, self._output, self._on_output, self._measures = child, output, on_output, measure
        self._tree = _ProcessTree(child.pid)
        self._tail, self._is_open = b"", True
        self._device_fault: Failure | None = None
        self._seconds = self._sampled_at = 0.0

    def wait(self, limit: Limit, cancelled: threading.Event, should_pause: Callable[[], bool]) -> Exit | None:
        """Returns how the child ended, or None as soon as `should_pause` is true. Time between calls does not count."""
        started = time.monotonic() - self._seconds
        try:
            while (status := self._child.poll()) is None:
                if cancelled.is_set():
                    raise CancelledError
                self._read(_TICK if self._is_open else _TICK / 5)
                self._seconds = time.monotonic() - started
                if should_pause():
                    return None
                if self._seconds - self._sampled_at > (_MEASURE_EVERY if self._measures else _LIST_EVERY):
                    self._sample()
                if self._seconds > limit(self._seconds):
                    return self._ended(None, timed_out=True, limit=limit(self._seconds))
        except LostError:
            status = None
        return self._ended(status)

    def interrupt(self, timeout: float) -> None:
        """Sends its processes a Ctrl-C, and waits up to `timeout` seconds for them to end by themselves."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.pid, signal.SIGINT)
        limit = self._seconds + timeout
        self.wait(lambda _: limit, threading.Event(), lambda: False)

    def so_far(self, status: int | None) -> Exit:
        """Returns what is known of the child, as if it ended now with this status."""
        self._sample()
        self._read(0)
        tree, seconds = self._tree, max(self._seconds, _TICK)
        ports, cores = frozenset(tree.ports), round(sum(tree.cpu_seconds.values()) / seconds, 1)
        output = self._tail.decode(errors="replace")
        return Exit(status, False, 0.0, seconds, output, ports, tree.memory, cores, self._device_fault)

    def close(self) -> None:
        """Kills all of its processes."""
        self._tree.kill()
        if isinstance(self._child, subprocess.Popen):
            self._child.wait()

    def _ended(self, status: int | None, **more: Any) -> Exit:
        self.close()
        return replace(self.so_far(status), **more)

    def _read(self, timeout: float) -> None:
        if select.select([self._output] if self._is_open else [], [], [], timeout)[0]:
            chunk = os.read(self._output, 1 << 20)
            self._device_fault = self._device_fault or Failure.of_device((self._tail + chunk).decode(errors="replace"))
            self._tail, self._is_open = (self._tail + chunk[-KEPT_OUTPUT:])[-KEPT_OUTPUT:], bool(chunk)
            self._on_output(chunk)

    def _sample(self) -> None:
        self._tree.find_members()
        if self._measures:
            self._tree.measure()
        self._sampled_at = self._seconds


class _ProcessTree:
    """A process and its descendants, including those that have left its process group."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.members: set[psutil.Process] = set()
        self.ports: set[int] = set()
        self.memory, self.is_killed = 0, False
        self.cpu_seconds: dict[int, float] = {}
        with suppress(psutil.Error):
            self.members.add(psutil.Process(pid))

    def measure(self) -> None:
        memory = 0
        for process in self.members:
            with suppress(psutil.Error):
                memory += process.memory_info().rss
                self.cpu_seconds[process.pid] = sum(process.cpu_times()[:2])
                listening = (c for c in process.net_connections("tcp") if c.status == psutil.CONN_LISTEN)
                self.ports.update(connection.laddr.port for connection in listening)
        self.memory = max(self.memory, memory)

    def kill(self) -> None:
        if self.is_killed:  # Its id may have been given to another process by now.
            return
        self.is_killed = True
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
