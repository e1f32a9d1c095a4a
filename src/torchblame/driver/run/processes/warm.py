"""The driver's end of the fork server."""

import os
import select
import socket
import subprocess
import threading
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec

from torchblame import debug_log
from torchblame.driver.run.processes.commands import python_running
from torchblame.driver.run.processes.supervision import CancelledError, LostError
from torchblame.model.protocol.places import Places
from torchblame.model.protocol.spec import READY, Job, plain_environment
from torchblame.model.workload import Workload

_LONGEST_WARM_UP = 600
# An idle OpenMP thread would spin thirty times as long, on a core that another probe needs.
_BRIEF_SPIN = {"GOMP_SPINCOUNT": "10000"}


class WarmParent:
    def __init__(self, control: socket.socket, end: Callable[[], None]) -> None:
        self._control, self._end = control, end
        self._lock = threading.Lock()
        self._ready: bool | None = None

    @classmethod
    def started(cls, places: Places, mark: Mapping[str, str], log: Path) -> "WarmParent":
        """Starts the fork server and returns at once, so that it warms up while the first run goes on."""
        ours, theirs = socket.socketpair()
        with theirs, log.open("wb") as output:
            process = subprocess.Popen(
                python_running(
                    "torchblame.target.hosts.forkserver",
                    str(theirs.fileno()),
                    msgspec.json.encode(places).decode(),
                    debug_log.current_path() or "",
                ),
                env=({} if "OMP_WAIT_POLICY" in os.environ else _BRIEF_SPIN) | plain_environment(places) | dict(mark),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

        def end() -> None:
            process.kill()
            process.wait()

        return cls(ours, end)

    def fork(
        self, workload: Workload, environment: Mapping[str, str], input: int, output: int, cancelled: threading.Event
    ) -> "_Forked | None":
        """Starts the workload in a fork of the server. Returns None if the server is not available."""
        ours, theirs = socket.socketpair()
        job = Job(workload, {os.fsencode(name): os.fsencode(value) for name, value in environment.items()})
        try:
            with self._lock, theirs:
                if not self._await_ready(cancelled):
                    raise LostError
                socket.send_fds(self._control, [b"F"], [theirs.fileno(), input, output])
            ours.sendall(msgspec.json.encode(job) + b"\n")
            return _Forked(ours)
        except (OSError, LostError):
            debug_log.swallowed("forking from the warm parent")
            ours.close()
            return None

    def close(self) -> None:
        self._control.close()
        self._end()

    def _await_ready(self, cancelled: threading.Event) -> bool:
        for _ in range(_LONGEST_WARM_UP * 10 if self._ready is None else 0):
            if cancelled.is_set():
                raise CancelledError
            if select.select([self._control], [], [], 0.1)[0]:
                self._ready = self._control.recv(1) == READY
                break
        self._ready = bool(self._ready)
        return self._ready


class _Forked:
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self.pid = self._read_number()
        self._status: int | None = None

    def poll(self) -> int | None:
        if self._status is None and select.select([self._channel], [], [], 0)[0]:
            self._status = self._read_number()
        return self._status

    def _read_number(self) -> int:
        line = b""
        while not line.endswith(b"\n"):
            if not (byte := self._channel.recv(1)):
                raise LostError
            line += byte
        return int(line)

    def __del__(self) -> None:
        self._channel.close()
