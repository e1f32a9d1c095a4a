"""The driver's end of the cluster: starts workers, sends them the user's files, and retries a lost worker's probe."""

import logging
import os
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import psutil
import ray
from ray.exceptions import RayError, RayTaskError

from torchblame.debug_log import swallowed
from torchblame.driver.run import machine
from torchblame.driver.run.allowance import Allowance
from torchblame.driver.run.bisector import BACKEND_VARIABLE
from torchblame.driver.run.hosts.ray.mirror import import_root
from torchblame.driver.run.hosts.ray.worker import Worker, WorkerSetup
from torchblame.driver.run.processes.supervision import CancelledError
from torchblame.model.checks.options import CheckOptions
from torchblame.model.environment import steering_variables
from torchblame.model.errors import UsageError
from torchblame.model.protocol.held import HeldProbe
from torchblame.model.protocol.outcome import Footprint, Outcome
from torchblame.model.protocol.probing import Progress, Request, StoppedError, Variant
from torchblame.model.workload import Form, Workload

PATIENCE = 600.0
"""How long to wait while the cluster has no worker for us at all."""
MOST_LOSSES = 5
_PIECE, _MOST_DATA = 64 << 20, 512 << 20
_TICK = 0.05


class RayCluster:
    """Runs probes on Ray. `tensors` are the capture's files, which need not exist until the first probe is sent."""

    def __init__(
        self,
        workload: Workload,
        checks: CheckOptions,
        torch: str,
        allowance: Allowance,
        tensors: Sequence[str],
        progress: Progress,
        cancelled: threading.Event,
    ) -> None:
        self._workload, self._checks, self._torch, self._allowance = workload, checks, torch, allowance
        self._tensors, self._progress, self._cancelled = tensors, progress, cancelled
        self._lock = threading.Lock()
        self._width = self._failed_setups = 0
        self._starting: dict[Any, Any] = {}
        """The workers that are being set up, by the reference that resolves when each is ready."""
        self._idle: list[Any] = []
        self._busy: list[Any] = []

    def takes(self, subject: Variant | HeldProbe, *, fresh: bool) -> bool:
        return isinstance(subject, Variant) and not fresh and bool(self._allowance.first or subject.script)

    def width(self, subject: Variant) -> int:
        """Returns how many workers fit, by what the first run needed. That stays the same if nodes come and go."""
        first = self._allowance.first
        if not self._width:
            footprint = first.footprint if first else Footprint()
            nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
            wanted = {"CPU": max(1, round(footprint.cores)), "memory": footprint.memory}
            needs = {name: min(amount, max(node.get(name, 0) for node in nodes)) for name, amount in wanted.items()}
            needs |= {"CPU": needs["CPU"] or wanted["CPU"], "GPU": self._allowance.gpus_for(subject)}
            room = sum(min(node.get(name, 0) // amount for name, amount in needs.items() if amount) for node in nodes)
            self._needs, self._setup = needs, self._pack(footprint)
            self._width = self._allowance.limits.jobs or max(1, int(room))
            self._progress.tell(
                f"Workers on the cluster: {self._width}, each with {needs['CPU']:g} CPU and {needs['GPU']:g} GPU."
            )
        return self._width if subject.script or self._allowance.may_overlap else 1

    def run(self, request: Request, subject: Variant, *, hold: bool) -> Outcome:
        limit, watch_footprint = self._allowance.timeout(request, subject), self._allowance.wants_footprint(request)
        for _ in range(MOST_LOSSES):
            worker = self._take()
            try:
                result = worker.launch.remote(request, subject, limit, watch_footprint)
                while not ray.wait([result], timeout=_TICK)[0]:
                    if self._cancelled.is_set():
                        raise CancelledError
                outcome: Outcome = ray.get(result)
            except RayError as error:
                self._progress.tell(f"A worker was lost, so its probe will run again: {_reason(error)}")
                with self._lock:
                    self._busy.remove(worker)
                    ray.kill(worker)
            else:
                with self._lock:
                    self._busy.remove(worker)
                    self._idle.append(worker)
                return outcome
        raise StoppedError(f"{MOST_LOSSES} workers in a row were lost on one probe")

    def close(self) -> None:
        if closing := [worker.close.remote() for worker in (*self._idle, *self._busy, *self._starting.values())]:
            # One that has not been given a place will never answer.
            with suppress(RayError):
                ray.wait(closing, num_returns=len(self._idle) + len(self._busy) or 1, timeout=10)

    def _take(self) -> Any:
        """Waits for an idle worker, marks it busy and returns it."""
        alone_since = time.monotonic()
        while not self._cancelled.is_set():
            with self._lock:
                self._start_workers()
                if self._idle:
                    self._busy.append(self._idle.pop())
                    return self._busy[-1]
                alone_since = time.monotonic() if self._busy else alone_since
            if time.monotonic() - alone_since > PATIENCE:
                raise StoppedError(f"the cluster has had no room for a worker for {PATIENCE:g} s")
            time.sleep(_TICK)
        raise CancelledError

    def _start_workers(self) -> None:
        """Marks the workers that have become ready as idle, and starts as many as are missing."""
        ready = ray.wait(list(self._starting), num_returns=len(self._starting), timeout=0)[0] if self._starting else []
        for reference in ready:
            worker = self._starting.pop(reference)
            try:
                ray.get(reference)
                self._idle.append(worker)
            except RayError as error:
                swallowed("setting up a worker")
                self._failed_setups += 1
                if self._failed_setups >= MOST_LOSSES and not self._idle and not self._busy:
                    raise StoppedError(f"no worker could be set up on the cluster: {_reason(error)}") from error
        needs = self._needs
        missing = self._width - len(self._starting) - len(self._idle) - len(self._busy)
        # A node that refuses one worker would refuse them without end.
        for _ in range(missing if self._failed_setups < MOST_LOSSES or missing == self._width else 0):
            resources = {"num_cpus": needs["CPU"], "num_gpus": needs["GPU"], "memory": int(needs["memory"]) or None}
            worker = ray.remote(Worker).options(**resources, max_concurrency=2).remote()
            self._starting[worker.unpack.remote(self._setup)] = worker

    def _pack(self, footprint: Footprint) -> WorkerSetup:
        """Returns what a worker needs to run the workload: its files, its import paths and its variables."""
        workload, room = self._workload, _MOST_DATA
        named = [os.path.abspath(os.path.join(workload.cwd, word)) for word in (workload.target, *workload.args)]
        if workload.form is Form.COMMAND and not _is_script(named[0]):
            del named[0]  # A program such as Python works only where it is installed.
        paths = [path for path in (*footprint.imported, *self._tensors) if os.path.isfile(path)]
        data = {path for path in (*named, *footprint.read) if os.path.isfile(path)} - set(paths)
        for path in sorted(data, key=os.path.getsize):
            room -= os.path.getsize(path)
            if room >= 0:
                paths.append(path)
        # Inductor generates other code for another number of threads.
        threads = str(min(psutil.cpu_count(logical=False) or 1, machine.cores()))
        variables = steering_variables() | {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", threads)}
        variables |= {name: os.environ[name] for name in (BACKEND_VARIABLE,) if name in os.environ}
        roots = tuple(sorted(set(map(import_root, footprint.imported))))
        files = {path: _upload(path) for path in paths}
        return WorkerSetup(workload, self._checks, self._torch, variables, roots, files)


@contextmanager
def connected(address: str) -> Iterator[None]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        where = urlsplit(address if "://" in address else f"//{address}")
        if where.port:  # Ray itself would go on trying for minutes.
            socket.create_connection((where.hostname, where.port), timeout=10).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError) as error:
        raise UsageError(f"cannot reach a Ray cluster at {address}: {str(error).rstrip('.')}.") from error
    try:
        yield
    finally:
        ray.shutdown()


def _is_script(path: str) -> bool:
    with suppress(OSError), open(path, "rb") as file:
        return file.read(2) == b"#!"
    return False


def _upload(path: str) -> list[Any]:
    """Puts the file into Ray's object store, and returns references to its pieces."""
    with open(path, "rb") as file:
        return [ray.put(piece) for piece in iter(lambda: file.read(_PIECE), b"")]


def _reason(error: RayError) -> str:
    lines = str(error.cause if isinstance(error, RayTaskError) else error).strip().splitlines()
    return next((line for line in reversed(lines) if "Error: " in line), lines[0] if lines else type(error).__name__)
