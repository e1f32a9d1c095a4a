"""Runs the workload once, on this machine, under one plan."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec import structs

from torchblame import debug_log
from torchblame.driver.run import bisector
from torchblame.driver.run.files import Start, UsersFiles
from torchblame.driver.run.processes.held_job import HeldJob
from torchblame.driver.run.processes.reaper import reaping
from torchblame.driver.run.processes.running import Listener, Running
from torchblame.driver.run.processes.standby import Gate, Standby
from torchblame.driver.run.processes.stdin import RepeatedStdin
from torchblame.driver.run.processes.supervision import Child, Exit, Limit, Supervision, spawn
from torchblame.driver.run.processes.warm import WarmParent
from torchblame.model.checks.comparison import Checking
from torchblame.model.checks.options import CheckOptions
from torchblame.model.decisions.plan import Caches, Plan
from torchblame.model.environment import NO_FORK_VARIABLE
from torchblame.model.errors import UsageError
from torchblame.model.files.changes import named
from torchblame.model.programs.program import Disguise
from torchblame.model.protocol.held import HeldPart, HeldProbe, NotHeldError
from torchblame.model.protocol.mail import Probe
from torchblame.model.protocol.outcome import Outcome
from torchblame.model.protocol.places import Places
from torchblame.model.protocol.probing import Request, StoppedError, Variant
from torchblame.model.protocol.spec import (
    EVENTS,
    ProbeSpec,
    environment_for,
    places_for,
    plain_environment,
    users_cache,
)
from torchblame.model.workload import Form, Workload


@dataclass(frozen=True)
class FunctionHost:
    """Where a function of the user's process is called: in forks of a copy of that process, or by a script."""

    copy: WarmParent | None = None
    script: str | None = None
    note: str | None = None
    caveat: str | None = None
    """What else could explain a failure with no compiler."""


Hosting = Callable[[Path, Places], FunctionHost]


@dataclass(frozen=True)
class _Ready:
    variant: Variant
    workload: Workload
    disguise: Disguise | None = None
    prelude: str | None = None


class Launcher:
    """Starts the processes of probes, from any thread, and keeps all that they write under `scratch`."""

    def __init__(
        self,
        workload: Workload,
        scratch: Path,
        mark: dict[str, str],
        checks: CheckOptions,
        warm: bool,
        host: FunctionHost,
        input: int | None,
    ) -> None:
        self._checks, self._may_warm, self.host = checks, warm, host
        started = Workload(Form.SCRIPT, host.script, (), workload.cwd) if host.script else workload
        self._variants = {"": _Ready(Variant(), started)}
        self.workload, self.scratch, self._mark = started, scratch, mark
        self._for_the_script = bisector.variables_for(workload)
        self._feeder = RepeatedStdin(input, scratch / "input")
        self._standby: Standby | None = None
        self.trace = scratch / "trace.jsonl"
        self._lock = threading.Lock()
        self.cancelled = threading.Event()
        self.warm: WarmParent | None = None
        self.files: UsersFiles | None = None
        """If set, each run finds the user's files as the first did."""
        self.held: dict[HeldJob, Start | None] = {}
        self.starts = 0
        """Of the workload itself."""
        # torch's bisector keeps its state in the cache folder, and a plain run would obey it.
        with suppress(OSError):
            shutil.copytree(Path(users_cache(), "bisect"), scratch / "first" / "bisect")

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
        if variant.prelude:
            prelude.write_text(variant.prelude, encoding="utf-8")
        for link, target in variant.beside:
            (folder / link).symlink_to(target)
        disguise = structs.replace(variant.disguise, file=str(script)) if variant.disguise else None
        self._variants[name] = _Ready(variant, workload, disguise, str(prelude) if variant.prelude else None)
        return name

    def start_warming(self) -> None:
        with self._lock:
            may_fork = sys.platform == "linux" and not os.environ.get(NO_FORK_VARIABLE)
            if self.warm is None and self._may_warm and may_fork:
                places = places_for(Plan(), self.scratch, self.scratch)
                self.warm = WarmParent.started(places, self._mark, self.scratch / "warm-up.log")

    def stop_warming(self) -> None:
        """Frees the warm parent's memory. Another is started when a probe needs one."""
        with self._lock:
            if self.warm:
                self.warm.close()
            self.warm = None

    def stand_by(self, *, watch_footprint: bool, fresh: bool) -> None:
        """Starts the next fresh run of the workload now, and holds it at its first torch.compile.

        Unless it must be `fresh` in every way, it is a fork of the warm parent.
        """

        def run(gate: Gate) -> Outcome:
            request = Request(Plan(), fresh=fresh)
            return self._run(request, gate.limit, gate.cancelled, gate=gate.path, watch_footprint=watch_footprint)

        if self._standby is None and self.workload.form is not Form.CALL:
            self._standby = Standby(self.scratch / "gate.json", run)

    def expect(self, plan: Plan, limit: float) -> None:
        """Lets the run that stands by go on under this plan, which will probably be asked for."""
        if self._standby:
            self._standby.release(plan, limit)

    def workload_of(self, variant: str) -> Workload:
        return self._variants[variant].workload

    def launch(
        self,
        request: Request,
        limit: float,
        *,
        variables: Mapping[str, str] | None = None,
        listener: Listener | None = None,
        hold: bool = False,
        is_over: Callable[[], bool] = lambda: False,
        **more: Any,
    ) -> Outcome:
        """Runs it, with `more` of the spec's fields. With `hold` it may be left waiting at a call, among `held`.

        Once `is_over`, it is ended as if it had come to its limit.
        """
        if self._standby and (outcome := self._standby.passing_run(request, limit, self.cancelled)):
            return outcome
        if not request.fresh and _can_fork(self.workload_of(request.variant)):
            self.start_warming()
        more["deadline"] = time.time() + min(max(limit - 2, 0.8 * limit), threading.TIMEOUT_MAX)
        more["hold"] = str(self.scratch) if hold else None
        return self._run(request, lambda _: 0 if is_over() else limit, self.cancelled, variables, listener, **more)

    def run_unwatched(self, argv: Sequence[str], name: str, variables: Mapping[str, str], limit: float) -> Exit:
        """Runs a command with no agent in it. It works, and keeps its compile caches, in the named scratch folder."""
        (folder := self.scratch / name).mkdir(exist_ok=True)
        environment = plain_environment(places_for(Plan(), folder, folder)) | self._mark
        environment |= {"TRITON_CACHE_DIR": str(folder / "triton"), **variables}
        with ExitStack() as stack:
            reading, writing = os.pipe()
            stack.callback(os.close, reading)
            with open(writing, "wb"):
                child = spawn(argv, environment, str(folder), subprocess.DEVNULL, writing)
            supervision = stack.enter_context(closing(Supervision(child, reading, lambda _: None, measure=False)))
            end = supervision.wait(lambda _: limit, self.cancelled, lambda: False)
        assert end is not None
        return end

    def probe_held(self, request: Request, subject: HeldProbe, limit: float, *, fork: bool = False) -> Outcome:
        job = next((job for job in self.held if job.holds(subject.id)), None)
        if job is None:
            raise NotHeldError("the job is no longer held")
        if subject.part is not HeldPart.REST:
            with self.prepared(request.plan) as (spec, _):
                return job.probe(Probe(spec, subject), limit, self.cancelled, fork=fork)
        outcome = job.go_on(subject.id, request.plan, limit, self.cancelled)
        if outcome.held is None:
            del self.held[job]
            job.cleanup.close()
        return outcome

    def release(self, limit: float, *, hold: bool = False) -> Outcome | None:
        """Lets each held job fail as it would have. Returns how the first ended, or with `hold` where it next stops."""
        outcomes: list[Outcome | None] = []
        for job, start in list(self.held.items()):
            outcome = job.release(limit, self.cancelled, hold=hold and not outcomes)
            if outcome is None or outcome.held is None:
                del self.held[job]
                job.cleanup.close()
            outcomes.append(outcome and self._with_changes(outcome, start))
        return next(iter(outcomes), None)

    @contextmanager
    def prepared(self, plan: Plan, variant: str = "", **more: Any) -> Iterator[tuple[ProbeSpec, dict[str, str]]]:
        """Yields the spec, with `more` of its fields, and the environment for one run."""
        with tempfile.TemporaryDirectory(prefix="probe-", dir=self.scratch, ignore_cleanup_errors=True) as name:
            folder = Path(name)
            checks, ready = self._checks, self._variants[variant]
            if ready.variant.script:  # Calls are counted otherwise than in the script.
                tolerances = Checking(rtol=checks.checking.rtol, atol=checks.checking.atol)
                checks = structs.replace(checks, checking=tolerances)
            # A workaround must not be defeated by what the first run left in the graph caches.
            shares = plan.caches is Caches.USER and (ready.prelude is not None or more.get("watch_footprint"))
            places = places_for(plan, self.scratch, self.scratch if shares else folder, is_cure="gate" in more)
            more |= {"disguise": ready.disguise, "prelude": ready.prelude, "trace": str(self.trace)}
            more["debug_log"] = debug_log.current_path()
            spec = ProbeSpec(plan, places, str(folder / EVENTS), checks, **more)
            yield spec, environment_for(spec, folder) | self._mark | self._for_the_script

    def close(self) -> None:
        for each in (*(job.cleanup for job in self.held), self._standby, self.warm):
            if each:
                each.close()

    def _run(
        self,
        request: Request,
        limit: Limit,
        cancelled: threading.Event,
        variables: Mapping[str, str] | None = None,
        listener: Listener | None = None,
        **more: Any,
    ) -> Outcome:
        variant = self._variants[request.variant].variant
        runs_users_code = not variant.script or variant.is_the_job or variant.imports_users_code
        with ExitStack() as stack:
            start = self.files.begin() if self.files and runs_users_code else None
            if self.files and start:
                stack.callback(self.files.end, start)
            prepared = self.prepared(request.plan, request.variant, undo_log=start and start.log, **more)
            spec, environment = stack.enter_context(prepared)
            reading, writing = os.pipe()
            stack.callback(os.close, reading)
            with open(writing, "wb"):
                input = stack.enter_context(self._feeder.input())
                child, fresh = self._start(request, {**environment, **(variables or {})}, input, writing)
            running = Running(child, reading, spec, listener or Listener(), fresh=fresh, scratch=self.scratch)
            stack.callback(running.supervision.close)
            outcome = running.wait(limit, cancelled)
            if outcome.held:
                self.held[HeldJob(running, stack.pop_all(), outcome.seconds)] = start
        return self._with_changes(outcome, start)

    def _with_changes(self, outcome: Outcome, start: Start | None) -> Outcome:
        if not (self.files and start):
            return outcome
        if start.refused:
            return Outcome(void=f"there was no room to keep the original of {named(start.refused)}", is_spoilt=True)
        return structs.replace(outcome, footprint=structs.replace(outcome.footprint, changes=self.files.changes(start)))

    def _start(self, request: Request, environment: dict[str, str], input: int, output: int) -> tuple[Child, bool]:
        """Returns the child, and whether it is the workload exactly as the user would start it."""
        workload = self.workload_of(request.variant)
        with self._lock:
            self.starts += 1 if workload == self.workload else 0
        if workload.form is Form.CALL:
            if child := self.host.copy and self.host.copy.fork(workload, environment, input, output, self.cancelled):
                return child, True
            raise StoppedError("the copy of this process, from which probes are forked, has died")
        may_fork = _can_fork(workload) and not request.fresh and not request.plan.is_as_launched
        if self.warm and may_fork and (child := self.warm.fork(workload, environment, input, output, self.cancelled)):
            return child, False
        try:
            return spawn(workload.argv, environment, workload.cwd, input, output), True
        except OSError as error:
            raise UsageError(f"cannot start {workload.argv[0]}: {error.strerror}.") from error


@contextmanager
def launching(
    workload: Workload,
    scratch: Path,
    checks: CheckOptions | None = None,
    *,
    warm: bool = True,
    hosting: Hosting | None = None,
    input: int | None = None,
) -> Iterator[Launcher]:
    """Yields a launcher whose probes each read what comes from `input`, and leaves none of their processes."""
    with ExitStack() as stack:
        mark, plain = stack.enter_context(reaping(scratch))
        host = hosting(plain, places_for(Plan(), plain, plain)) if hosting else FunctionHost()
        if host.copy:  # It holds the reaper's pipe open, so it must go first.
            stack.callback(host.copy.close)
        launcher = Launcher(workload, plain, mark, checks or CheckOptions(), warm, host, input)
        stack.callback(launcher.close)
        if _can_fork(launcher.workload):
            launcher.start_warming()
        yield launcher


def _can_fork(workload: Workload) -> bool:
    is_file = workload.form is Form.SCRIPT and Path(workload.cwd, workload.target).is_file()
    return is_file or workload.form is Form.MODULE
