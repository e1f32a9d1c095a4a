"""Runs the workload once, on this machine, under one plan."""

import getpass
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from torchblame.model.checks import CheckOptions
from torchblame.model.errors import UsageError
from torchblame.model.outcome import Outcome
from torchblame.model.places import CACHE_VARIABLE, Places
from torchblame.model.plan import Caches, Plan
from torchblame.model.probing import Request
from torchblame.model.workload import Form, Workload
from torchblame.probes.order import Order, environment_for
from torchblame.probes.process import Child, spawn, supervise
from torchblame.probes.reading import outcome_of, read_events
from torchblame.probes.reaper import reaping
from torchblame.probes.warm import WarmParent


class Launcher:
    """Keeps all that it writes under `scratch`. It may be called from several threads."""

    def __init__(self, workload: Workload, scratch: Path, mark: dict[str, str], checks: CheckOptions) -> None:
        self._checks = checks
        self.workload, self.scratch, self._mark = workload, scratch, mark
        self.trace = scratch / "trace.jsonl"
        self.cancelled = threading.Event()
        self.warm: WarmParent | None = None
        self._users_cache = _users_cache()
        # torch's bisector keeps its state in the cache folder, and a plain run would obey it.
        with suppress(OSError):
            shutil.copytree(Path(self._users_cache, "bisect"), scratch / "first" / "bisect")

    def launch(self, request: Request, limit: float, *, watch_footprint: bool = False) -> Outcome:
        with self.prepared(request.plan, watch_footprint=watch_footprint) as (order, environment):
            reading, writing = os.pipe()
            try:
                try:
                    child, fresh = self._start(request, environment, writing)
                finally:
                    os.close(writing)
                end = supervise(child, reading, limit, self.cancelled)
            finally:
                os.close(reading)
            return outcome_of(read_events(Path(order.events)), end, fresh=fresh, ours=self.scratch)

    @contextmanager
    def prepared(self, plan: Plan, *, watch_footprint: bool = False) -> Iterator[tuple[Order, dict[str, str]]]:
        """The order and the environment for one run."""
        with tempfile.TemporaryDirectory(prefix="probe-", dir=self.scratch, ignore_cleanup_errors=True) as name:
            folder = Path(name)
            events = str(folder / "events.jsonl")
            order = Order(plan, self.places(plan, folder), events, self._checks, watch_footprint, str(self.trace))
            yield order, environment_for(order, folder) | self._mark

    def places(self, plan: Plan, folder: Path) -> Places:
        first = self.scratch / "first"
        kernels = first if plan.caches is Caches.USER else self.scratch / "kernels"
        return Places(str(kernels), str(folder / "graphs"), str(first), self._users_cache)

    def _start(self, request: Request, environment: dict[str, str], output: int) -> tuple[Child, bool]:
        may_fork = self.warm and not request.fresh and request.plan.caches is not Caches.USER
        if self.warm and may_fork and (child := self.warm.fork(self.workload, environment, output, self.cancelled)):
            return child, False
        try:
            return spawn(self.workload.argv, environment, self.workload.cwd, output), True
        except OSError as error:
            raise UsageError(f"cannot start {self.workload.argv[0]}: {error.strerror}.") from error


@contextmanager
def launching(
    workload: Workload, scratch: Path, checks: CheckOptions | None = None, *, warm: bool = True
) -> Iterator[Launcher]:
    """On the way out, no process of the workload's is left."""
    with ExitStack() as stack:
        mark = stack.enter_context(reaping())
        launcher = Launcher(workload, scratch, mark, checks or CheckOptions())
        if warm and _can_fork(workload):
            launcher.warm = WarmParent(launcher.places(Plan(), scratch), mark, scratch / "warm-up.log")
            stack.callback(launcher.warm.close)
        yield launcher


def _can_fork(workload: Workload) -> bool:
    is_ours_to_run = workload.form is Form.MODULE or (
        workload.form is Form.SCRIPT and Path(workload.cwd, workload.target).is_file()
    )
    return is_ours_to_run and sys.platform == "linux"


def _users_cache() -> str:
    if chosen := os.environ.get(CACHE_VARIABLE):
        return os.path.abspath(chosen)
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = f"uid_{os.getuid()}"
    return os.path.join(tempfile.gettempdir(), f"torchinductor_{user}")
