"""Runs the workload once, on this machine, under one plan."""

import getpass
import hashlib
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec import structs

from torchblame.model.checks import CheckOptions
from torchblame.model.comparison import Checking
from torchblame.model.errors import UsageError
from torchblame.model.outcome import Outcome
from torchblame.model.places import CACHE_VARIABLE, Places
from torchblame.model.plan import Caches, Plan
from torchblame.model.probing import Request, Variant
from torchblame.model.program import Disguise
from torchblame.model.workload import Form, Workload
from torchblame.probes.order import Capturing, Order, environment_for
from torchblame.probes.process import Child, spawn, supervise
from torchblame.probes.reading import outcome_of, read_events
from torchblame.probes.reaper import reaping
from torchblame.probes.warm import WarmParent


@dataclass(frozen=True)
class _Ready:
    workload: Workload
    disguise: Disguise | None = None
    prelude: str | None = None


class Launcher:
    """Keeps all that it writes under `scratch`. It may be called from several threads."""

    def __init__(
        self, workload: Workload, scratch: Path, mark: dict[str, str], checks: CheckOptions, warm: bool
    ) -> None:
        self._checks, self._may_warm = checks, warm
        self._variants = {"": _Ready(workload)}
        self.workload, self.scratch, self._mark = workload, scratch, mark
        self.trace = scratch / "trace.jsonl"
        self.cancelled = threading.Event()
        self.warm: WarmParent | None = None
        self._users_cache = _users_cache()
        # torch's bisector keeps its state in the cache folder, and a plain run would obey it.
        with suppress(OSError):
            shutil.copytree(Path(self._users_cache, "bisect"), scratch / "first" / "bisect")

    def add(self, variant: Variant) -> str:
        """Writes its files, and returns the name by which a request asks for it."""
        name = hashlib.sha256(msgspec.json.encode(variant)).hexdigest()[:16]
        if name in self._variants:
            return name
        folder = self.scratch / "variants" / name
        shutil.rmtree(folder, ignore_errors=True)  # An earlier launcher may have had the same variant.
        folder.mkdir(parents=True)
        workload, script, prelude = self.workload, folder / variant.name, folder / "workaround-to-try.py"
        if variant.script:
            script.write_text(variant.script, encoding="utf-8")
            # A module of the user's may read the arguments as it is imported, and must not act on its defaults.
            workload = Workload(Form.SCRIPT, str(script), self.workload.args, self.workload.cwd)
            self.start_warming()
        if variant.prelude:
            prelude.write_text(variant.prelude, encoding="utf-8")
        for link, target in variant.beside:
            (folder / link).symlink_to(target)
        disguise = structs.replace(variant.disguise, file=str(script)) if variant.disguise else None
        self._variants[name] = _Ready(workload, disguise, str(prelude) if variant.prelude else None)
        return name

    def start_warming(self) -> None:
        if self.warm is None and self._may_warm and sys.platform == "linux":
            self.warm = WarmParent(self.places(Plan(), self.scratch), self._mark, self.scratch / "warm-up.log")

    def workload_of(self, variant: str) -> Workload:
        return self._variants[variant].workload

    def launch(
        self, request: Request, limit: float, *, watch_footprint: bool = False, capture: Capturing | None = None
    ) -> Outcome:
        preparing = self.prepared(request.plan, request.variant, watch_footprint=watch_footprint, capture=capture)
        with preparing as (order, environment):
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
    def prepared(
        self, plan: Plan, variant: str = "", *, watch_footprint: bool = False, capture: Capturing | None = None
    ) -> Iterator[tuple[Order, dict[str, str]]]:
        """The order and the environment for one run."""
        with tempfile.TemporaryDirectory(prefix="probe-", dir=self.scratch, ignore_cleanup_errors=True) as name:
            folder = Path(name)
            checks, ready = self._checks, self._variants[variant]
            if ready.workload != self.workload:  # Calls are counted otherwise than in the script.
                checks = structs.replace(
                    checks, checking=Checking(rtol=checks.checking.rtol, atol=checks.checking.atol)
                )
            # A workaround must not be defeated by what the first run left in the graph caches.
            shares = plan.caches is Caches.USER and (ready.prelude is not None or watch_footprint)
            places, events = self.places(plan, self.scratch if shares else folder), str(folder / "events.jsonl")
            order = Order(
                plan, places, events, checks, watch_footprint, capture, ready.disguise, ready.prelude, str(self.trace)
            )
            yield order, environment_for(order, folder) | self._mark

    def places(self, plan: Plan, folder: Path) -> Places:
        first = self.scratch / "first"
        kernels = first if plan.caches is Caches.USER else self.scratch / "kernels"
        return Places(str(kernels), str(folder / "graphs"), str(first), self._users_cache)

    def _start(self, request: Request, environment: dict[str, str], output: int) -> tuple[Child, bool]:
        workload = self.workload_of(request.variant)
        may_fork = _can_fork(workload) and not request.fresh and request.plan.caches is not Caches.USER
        if self.warm and may_fork and (child := self.warm.fork(workload, environment, output, self.cancelled)):
            return child, False
        try:
            return spawn(workload.argv, environment, workload.cwd, output), True
        except OSError as error:
            raise UsageError(f"cannot start {workload.argv[0]}: {error.strerror}.") from error


@contextmanager
def launching(
    workload: Workload, scratch: Path, checks: CheckOptions | None = None, *, warm: bool = True
) -> Iterator[Launcher]:
    """On the way out, no process of the workload's is left."""
    with reaping() as mark:
        launcher = Launcher(workload, scratch, mark, checks or CheckOptions(), warm)
        try:
            if _can_fork(workload):
                launcher.start_warming()
            yield launcher
        finally:
            if launcher.warm:
                launcher.warm.close()


def _can_fork(workload: Workload) -> bool:
    is_file = workload.form is Form.SCRIPT and Path(workload.cwd, workload.target).is_file()
    return is_file or workload.form is Form.MODULE


def _users_cache() -> str:
    if chosen := os.environ.get(CACHE_VARIABLE):
        return os.path.abspath(chosen)
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = f"uid_{os.getuid()}"
    return os.path.join(tempfile.gettempdir(), f"torchinductor_{user}")
