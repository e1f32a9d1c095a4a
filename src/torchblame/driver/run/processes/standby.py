"""A fresh run of the script that is started before its plan is known, so that its start-up overlaps with the search."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import msgspec

from torchblame.driver.run.processes.supervision import CancelledError
from torchblame.model.decisions.plan import Plan, Watch
from torchblame.model.protocol.outcome import Outcome
from torchblame.model.protocol.probing import Request

_TICK = 0.02


class Gate:
    def __init__(self, path: Path) -> None:
        self.path, self.cancelled = str(path), threading.Event()
        self._deadline = math.inf

    def limit(self, elapsed: float) -> float:
        return elapsed + self._deadline - time.monotonic()

    def open(self, plan: Plan, limit: float) -> None:
        draft = Path(f"{self.path}.draft")
        draft.write_bytes(msgspec.json.encode(plan))
        self._deadline = time.monotonic() + limit
        draft.replace(self.path)


class Standby:
    """A run that waits at its first torch.compile, and then serves one request."""

    def __init__(self, path: Path, run: Callable[[Gate], Outcome]) -> None:
        self._gate, self._lock = Gate(path), threading.Lock()
        self._plan: Plan | None = None
        self._is_taken = False
        self._thread = ThreadPoolExecutor(1)
        self._run = self._thread.submit(run, self._gate)

    def release(self, plan: Plan, limit: float) -> None:
        starts_alike = not plan.is_as_launched and set(plan.watch) <= {Watch.EAGER, Watch.STRICT}
        with self._lock:
            if self._plan is None and plan.off and starts_alike and not self._run.done():
                self._plan, self._released = plan, time.monotonic()
                self._gate.open(plan, limit)

    def passing_run(self, request: Request, limit: float, cancelled: threading.Event) -> Outcome | None:
        """Returns its outcome for the request if it passes with a switch fired. The wait itself may cause a failure."""
        plan = request.plan
        if request.variant:
            return None
        if request.fresh:
            self.release(plan, limit)
        with self._lock:
            is_ours = request.fresh and plan == self._plan and not self._is_taken
            self._is_taken |= is_ours
        if not is_ours:
            if self._plan and not self._is_taken:  # The guess was wrong, and two runs of the script might collide.
                self.close()
            return None
        while not wait([self._run], _TICK).done:
            if cancelled.is_set():
                self._gate.cancelled.set()
                raise CancelledError
        if self._gate.cancelled.is_set():
            return None
        outcome = msgspec.structs.replace(self._run.result(), seconds=round(time.monotonic() - self._released, 2))
        has_fired = not set(plan.off).isdisjoint(outcome.refused)
        return outcome if outcome.passed and has_fired else None

    def close(self) -> None:
        self._gate.cancelled.set()
        self._thread.shutdown()
