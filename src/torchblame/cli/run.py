"""`torchblame run`, `replay` and `crossref`: joins the probes, the investigation and the report."""

import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from msgspec import structs
from rich.console import Console

from torchblame.cli.reporting import Tracing, store_diagnosis, write_report
from torchblame.cli.sequel import follow_up
from torchblame.investigate.crossref import cross_check
from torchblame.investigate.findings import Notebook, Scope
from torchblame.investigate.lab import Lab
from torchblame.investigate.replays import is_affordable
from torchblame.investigate.run import cause_in, find_cause, investigate
from torchblame.model import capture
from torchblame.model.checks import CheckOptions
from torchblame.model.diagnosis import Diagnosis, Verdict
from torchblame.model.errors import UsageError
from torchblame.model.workload import Workload
from torchblame.probes import bisector, journal, preflight
from torchblame.probes.folder import Folder, claimed
from torchblame.probes.launcher import Hosting, Launcher, launching
from torchblame.probes.pool import FIRST_TIMEOUT, Limits, Pool
from torchblame.report.progress import showing_progress
from torchblame.report.text import diagnosis_text, sequel_text
from torchblame.repro.reduce import DEFAULT_SECONDS

_WARNING = (
    "torchblame will run {} many times, some of them at once. Whatever it sends or changes, it will do each time."
)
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
    input: int | None = None
    """A descriptor, from which each probe gets its standard input."""
    hosting: Hosting | None = None
    """For a workload that is a call. Its diagnosis is returned, and not printed."""


def diagnose(command: str, workload: Workload, options: Options) -> Diagnosis:
    """For `replay`, the workload names the folder of a capture."""
    started = time.monotonic()
    saved = Path(workload.target).absolute() if command == "replay" else None
    if saved:
        inquiry, warning = cause_in(capture.load(saved)), CAPTURE_IS_CODE
    else:
        inquiry, warning = cross_check if command == "crossref" else find_cause, _WARNING
        preflight.check_workload(workload)
    torch = preflight.torch_version()
    preflight.check_settings(options.scope.extra_settings)
    console, notebook = Console(soft_wrap=True, quiet=options.hosting is not None), Notebook()

    with ExitStack() as run:
        remote = run.enter_context(ExitStack())
        if options.ray:
            remote.enter_context(_ray().connected(options.ray))
        if options.hosting is None:  # The process is ours. Ray has a handler of its own, which would skip the report.
            signal.signal(signal.SIGTERM, signal.default_int_handler)
        folder = run.enter_context(claimed(options.out))
        record = _begin(
            command, folder, journal.header_for(workload, torch, options.limits.timeout, options.checks), options
        )
        launcher = run.enter_context(
            launching(workload, folder.scratch, options.checks, hosting=options.hosting, input=options.input)
        )
        with showing_progress() as progress:
            progress.tell(
                f"Resuming after {len(record)} probes." if options.resume else warning.format(workload.target)
            )
            pool = Pool(launcher, record, progress, options.limits, folder, saved and saved / capture.TENSORS)
            if options.ray:
                cluster = _ray().RayCluster(
                    workload, options.checks, torch, options.limits.jobs, pool.tensors, progress
                )
                pool.cluster = remote.enter_context(closing(cluster))
            lab = Lab(pool, progress, options.repeat)
            diagnosis = investigate(inquiry, lab, options.scope, notebook)
            diagnosis = structs.replace(
                diagnosis,
                command=command,
                flags=options.checks.checking.flags,
                workload=workload,
                torch=torch,
                seconds=round(time.monotonic() - started, 1),
                replay=diagnosis.replay and structs.replace(diagnosis.replay, folder=str(saved or folder.capture)),
                notes=(*diagnosis.notes, *filter(None, _remarks(launcher, notebook, diagnosis))),
            )
            with progress.paused():
                console.print(diagnosis_text(diagnosis, folder.path))
            store_diagnosis(diagnosis, folder)
            pool.cluster = None  # What follows measures speed, and writes files that are wanted here.
            remote.close()
            is_done = command == "crossref" or options.scope.culprit_only or notebook.interrupted
            goes_on, told = diagnosis.verdict is Verdict.FAULT and not is_done, len(diagnosis.notes)
            if goes_on:
                compare = options.scope.compare
                diagnosis = follow_up(lab, notebook, diagnosis, folder, options.reduce_seconds, compare=compare)
        if goes_on:
            console.print(sequel_text(diagnosis, folder.path, diagnosis.notes[told:]))
            store_diagnosis(
                diagnosis := structs.replace(diagnosis, seconds=round(time.monotonic() - started, 1)), folder
            )
        write_report(diagnosis, folder, folder.journal, console, _tracing(launcher, pool, notebook, options))
    return diagnosis


def _begin(command: str, folder: Folder, header: journal.Header, options: Options) -> journal.Journal:
    """Wherever a kill comes, it leaves no journal that speaks of a capture which is gone."""
    captures = command not in ("replay", "crossref")
    try:
        if captures:
            folder.check_capture()
        record = (journal.resume if options.resume else journal.start)(folder.journal, header)
        if captures and not record.has_capture:
            folder.clear_capture()
        folder.clear_results()
    except OSError as error:
        raise UsageError(f"cannot write to {folder.path}: {error.strerror}.") from error
    return record


def _remarks(launcher: Launcher, notebook: Notebook, diagnosis: Diagnosis) -> Iterator[str | None]:
    """On how the probes differed from a run that the user would have started."""
    yield launcher.host.note
    yield launcher.host.caveat if diagnosis.verdict is Verdict.FAILS_WITHOUT_COMPILE else None
    yield bisector.note_for(launcher.workload, notebook.first.footprint.imported if notebook.first else ())


def _tracing(launcher: Launcher, pool: Pool, notebook: Notebook, options: Options) -> Tracing | str:
    if notebook.interrupted or launcher.cancelled.is_set() or pool.seconds_left <= 0:
        return "the search was cut short"
    if options.scope.culprit_only:
        return "--culprit-only leaves out the traced run"
    if notebook.first and not notebook.replay and not is_affordable(notebook.first, options.scope):
        return "the script is run again only if it is quick, or with --confirm"
    return Tracing(launcher, min(options.limits.timeout or FIRST_TIMEOUT, pool.seconds_left))


def _ray() -> Any:
    if find_spec("ray") is None:
        raise UsageError("--ray needs Ray. Install torchblame with its extra: pip install '.[ray]'")
    from torchblame.probes.cluster import driver

    return driver
