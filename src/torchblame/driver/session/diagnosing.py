"""Joins the probes, the investigation and the report, for `run`, `replay`, `crossref` and the Python functions."""

import functools
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click
from msgspec import structs
from rich.console import Console

from torchblame.driver.against.environments import environment_of
from torchblame.driver.against.trying import Others
from torchblame.driver.investigate.experiments import Experiments
from torchblame.driver.investigate.explanation import Explanation
from torchblame.driver.investigate.job.crossref import cross_check
from torchblame.driver.investigate.job.questions import cause_in, find_cause, investigate
from torchblame.driver.investigate.job.replays import QUICK, is_affordable
from torchblame.driver.investigate.scope import Scope
from torchblame.driver.report.progress import PlainProgress, showing_progress
from torchblame.driver.report.text import diagnosis_text, printable, sequel_text
from torchblame.driver.repro.reduce import DEFAULT_SECONDS
from torchblame.driver.run import bisector, journal, preflight
from torchblame.driver.run.allowance import FIRST_TIMEOUT, Limits
from torchblame.driver.run.files import UsersFiles
from torchblame.driver.run.folder import Folder, claimed
from torchblame.driver.run.pool import Pool
from torchblame.driver.run.processes.launcher import Hosting, Launcher, launching
from torchblame.driver.session.earlier import make_way, tell_where
from torchblame.driver.session.follow_up import follow_up
from torchblame.driver.session.results import Tracing, store_diagnosis, write_report
from torchblame.driver.workaround.candidates import candidates
from torchblame.model.checks.options import CheckOptions
from torchblame.model.diagnosis import Diagnosis, Verdict
from torchblame.model.errors import UsageError
from torchblame.model.files.changes import named
from torchblame.model.programs import capture
from torchblame.model.protocol.events import RECOMPILE_LIMIT
from torchblame.model.protocol.outcome import Outcome
from torchblame.model.workload import Workload

CAPTURE_IS_CODE = "A capture is code, and {} will now be run. `torchblame replay --show` prints it without running it."


@dataclass(frozen=True)
class Options:
    out: Path
    scope: Scope = field(default_factory=Scope)
    limits: Limits = field(default_factory=Limits)
    checks: CheckOptions = field(default_factory=CheckOptions)
    repeat: int = 1
    resume: bool = False
    reduce_seconds: float = DEFAULT_SECONDS
    ray: str | None = None
    allow_writes: bool = False
    against: tuple[str, ...] = ()
    input: int | None = None
    """A descriptor, from which each probe gets its standard input."""
    hosting: Hosting | None = None
    """For a workload that is a call. Its diagnosis is returned, and not printed."""


def diagnose(command: str, workload: Workload, options: Options) -> Diagnosis:
    """Diagnoses the workload, and prints and stores the results. For `replay`, it names the folder of a capture."""
    started = time.monotonic()
    saved = Path(workload.target).absolute() if command == "replay" else None
    if saved:
        inquiry, warning = cause_in(capture.load(saved)), CAPTURE_IS_CODE
    else:
        inquiry, warning = cross_check if command == "crossref" else find_cause, "Running {}."
        preflight.check_workload(workload)
    torch = preflight.torch_version()
    preflight.check_settings(options.scope.extra_settings)
    environments = list(dict.fromkeys(map(environment_of, options.against)))
    console = Console(soft_wrap=True, quiet=options.hosting is not None)

    with ExitStack() as run:
        remote = run.enter_context(ExitStack())
        if options.ray:
            remote.enter_context(_ray().connected(options.ray))
        if options.hosting is None:  # The process is ours. Ray has a handler of its own, which would skip the report.
            signal.signal(signal.SIGTERM, signal.default_int_handler)
        folder = run.enter_context(claimed(options.out))
        header = journal.header_for(workload, torch, options.limits.timeout, options.checks)
        record = _begin(command, folder, header, options)
        files = UsersFiles(folder, workload.cwd, resume=bool(record), allow_writes=options.allow_writes)
        launcher = run.enter_context(
            launching(workload, folder.scratch, options.checks, hosting=options.hosting, input=options.input)
        )
        launcher.files = None if saved else files
        run.callback(put_back, launcher, files)
        with showing_progress() as progress:
            progress.tell(
                f"Resuming after {len(record)} probes." if options.resume else warning.format(workload.target)
            )
            consent = functools.partial(_consent, progress, options)
            pool = Pool(launcher, record, progress, options.limits, folder, saved and saved / capture.TENSORS, consent)
            if options.ray:
                cluster = _ray().RayCluster(
                    workload, options.checks, torch, pool.allowance, pool.tensors, progress, launcher.cancelled
                )
                pool.cluster = remote.enter_context(closing(cluster))
            experiments = Experiments(pool, progress, options.scope, options.repeat)
            diagnosis, found = investigate(inquiry, experiments)
            was_cut_short = launcher.cancelled.is_set()
            with suppress(KeyboardInterrupt):
                pool.release()
            first = experiments.findings.first
            captured = saved or (folder.capture if first and first.capture else "")
            diagnosis = structs.replace(
                diagnosis,
                changes=(*files.first_changes(), *files.scratch_logs(first.footprint.written if first else ())),
                starts=0 if saved else launcher.starts,
                command=command,
                flags=options.checks.checking.flags,
                workload=workload,
                torch=torch,
                seconds=round(time.monotonic() - started, 1),
                replay=diagnosis.replay and structs.replace(diagnosis.replay, folder=str(captured)),
                notes=(*diagnosis.notes, *filter(None, _remarks(launcher, first, diagnosis, options))),
            )
            with progress.paused():
                console.print(diagnosis_text(diagnosis, folder.path, _next_step(command, diagnosis, found, options)))
            store_diagnosis(diagnosis, folder)
            pool.cluster = None  # What follows measures speed, and writes files that are wanted here.
            remote.close()
            is_brief = options.scope.culprit_only and not environments
            is_done = command == "crossref" or is_brief or experiments.findings.interrupted
            goes_on, told = diagnosis.verdict is Verdict.FAULT and not is_done, len(diagnosis.notes)
            if goes_on:
                others = Others(environments, launcher, options.limits.timeout or FIRST_TIMEOUT, options.allow_writes)
                diagnosis = follow_up(experiments, found, diagnosis, folder, options.reduce_seconds, others)
        if goes_on:
            console.print(sequel_text(diagnosis, folder.path, diagnosis.notes[told:]))
            seconds, starts = round(time.monotonic() - started, 1), 0 if saved else launcher.starts
            store_diagnosis(diagnosis := structs.replace(diagnosis, seconds=seconds, starts=starts), folder)
        was_cut_short |= launcher.cancelled.is_set() or experiments.findings.interrupted or pool.seconds_left <= 0
        tracing = "the search was cut short" if was_cut_short else _tracing(launcher, pool, first, diagnosis, options)
        write_report(diagnosis, folder, folder.journal, console, tracing)
    return diagnosis


def _next_step(command: str, diagnosis: Diagnosis, found: Explanation | None, options: Options) -> str:
    if found is None or command != "run" or diagnosis.is_only_limits:
        return ""
    if not options.scope.culprit_only:
        return "wait while a workaround and a repro are looked for. Ctrl-C keeps this answer"
    edit = next(iter(candidates(found, (), diagnosis.torch or "")), None)
    untried = f"{edit.description} (not tried yet). " if edit else ""
    how = "Pass culprit_only=False" if options.hosting else "Run again with --resume and without --culprit-only"
    return f"{untried}{how} for {'a verified workaround and ' if edit else ''}a repro"


def _begin(command: str, folder: Folder, header: journal.Header, options: Options) -> journal.Journal:
    """Starts or resumes the journal, and moves the results of an earlier search aside."""
    captures = command not in ("replay", "crossref")
    try:
        if captures:
            folder.check_capture()
        record = (journal.resume if options.resume else journal.start)(folder.journal, header)
        tell_where(make_way(folder, record, captures=captures))
    except OSError as error:
        raise UsageError(f"cannot write to {folder.path}: {error.strerror}.") from error
    return record


def _consent(progress: PlainProgress, options: Options, paths: tuple[str, ...]) -> bool:
    """Asks whether the job may be started again, if there is somebody to ask."""
    if options.allow_writes or options.hosting or not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        return options.allow_writes
    with progress.paused(), suppress(click.Abort):
        question = f"The job must be started again, and that may change {named(paths)} for good. Go ahead?"
        return click.confirm(printable(question), err=True)
    return False


def put_back(launcher: Launcher, files: UsersFiles) -> None:
    """Ends what is left of the job, and leaves the user's files as its first start did."""
    launcher.close()
    failed = files.close()
    for note in (*files.notes(), *([f"torchblame could not put back {named(failed)}."] if failed else [])):
        click.echo(printable(note), err=True)


def _remarks(launcher: Launcher, first: Outcome | None, diagnosis: Diagnosis, options: Options) -> Iterator[str | None]:
    """Yields notes on how the probes differed from a run that the user would have started."""
    yield launcher.host.note
    yield launcher.host.caveat if diagnosis.verdict is Verdict.FAILS_WITHOUT_COMPILE else None
    if diagnosis.verdict is Verdict.HEALTHY and first and RECOMPILE_LIMIT in first.fallbacks:
        yield f"{RECOMPILE_LIMIT}, so some calls ran eagerly. `torchblame slow` says why, and what that costs."
    if options.against and diagnosis.verdict is not Verdict.FAULT:
        yield "--against was not used: it runs the repro of a proven fault, and there is none."
    yield bisector.note_for(launcher.workload, first.footprint.imported if first else ())


def _tracing(
    launcher: Launcher, pool: Pool, first: Outcome | None, diagnosis: Diagnosis, options: Options
) -> Tracing | str:
    if options.scope.culprit_only:
        return "--culprit-only leaves out the traced run"
    is_cheap = not first or is_affordable(first, options.scope)
    was_searched = launcher.starts > 2 and first and first.seconds <= QUICK
    if not (diagnosis.replay and diagnosis.replay.folder) and not (is_cheap or was_searched):
        return "the script is started again for that only if it is quick and leaves no trace, or with --confirm"
    return Tracing(launcher, min(options.limits.timeout or FIRST_TIMEOUT, pool.seconds_left))


def _ray() -> Any:
    if find_spec("ray") is None:
        raise UsageError("--ray needs Ray. Install torchblame with its extra: pip install '.[ray]'")
    from torchblame.driver.run.hosts.ray import cluster

    return cluster
