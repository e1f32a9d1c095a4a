"""`torchblame run`, `replay` and `crossref`: joins the probes, the investigation and the report."""

import signal
import time
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from msgspec import structs
from rich.console import Console

from torchblame.cli.reporting import write_report
from torchblame.cli.sequel import follow_up
from torchblame.investigate.crossref import cross_check
from torchblame.investigate.findings import Notebook, Scope
from torchblame.investigate.lab import Lab
from torchblame.investigate.replays import is_affordable
from torchblame.investigate.run import cause_in, find_cause, investigate
from torchblame.model import capture
from torchblame.model.checks import CheckOptions
from torchblame.model.diagnosis import Diagnosis, Verdict
from torchblame.model.plan import stored
from torchblame.model.workload import Workload
from torchblame.probes import journal, preflight
from torchblame.probes.folder import Folder, claimed
from torchblame.probes.launcher import launching
from torchblame.probes.pool import FIRST_TIMEOUT, Limits, Pool
from torchblame.report.progress import showing_progress
from torchblame.report.text import FAILING_PLAN, PASSING_PLAN, diagnosis_text, sequel_text
from torchblame.repro.reduce import DEFAULT_SECONDS

_WARNING = (
    "torchblame will run {} many times, some of them at once. Whatever it sends or changes, it will do each time."
)
CAPTURE_IS_CODE = "A capture is code, and {} will now be run. `torchblame replay --show` prints it without running it."

_INQUIRIES = {"run": find_cause, "crossref": cross_check}


@dataclass(frozen=True)
class Options:
    out: Path
    scope: Scope = field(default_factory=Scope)
    limits: Limits = field(default_factory=Limits)
    checks: CheckOptions = field(default_factory=CheckOptions)
    repeat: int = 1
    resume: bool = False
    reduce_seconds: float = DEFAULT_SECONDS


def diagnose(command: str, workload: Workload, options: Options) -> Diagnosis:
    """For `replay`, the workload names the folder of a capture."""
    scope, limits = options.scope, options.limits
    started = time.monotonic()
    saved = Path(workload.target).absolute() if command == "replay" else None
    if saved:
        inquiry, warning = cause_in(capture.load(saved)), CAPTURE_IS_CODE
    else:
        inquiry, warning = _INQUIRIES[command], _WARNING
        preflight.check_workload(workload)
    torch = preflight.torch_version()
    preflight.check_settings(scope.extra_settings)
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    with claimed(options.out) as folder:
        if command == "run" and not options.resume:
            folder.clear_capture()
        header = journal.header_for(workload, torch, limits.timeout, options.checks)
        record = (journal.resume if options.resume else journal.start)(folder.journal, header)
        folder.clear_results()
        console, notebook = Console(soft_wrap=True), Notebook()
        with launching(workload, folder.scratch, options.checks) as launcher:
            with showing_progress() as progress:
                progress.tell(
                    f"Resuming after {len(record)} probes." if options.resume else warning.format(workload.target)
                )
                pool = Pool(launcher, record, progress, limits, folder, saved and saved / capture.TENSORS)
                lab = Lab(pool, progress, options.repeat)
                diagnosis = investigate(inquiry, lab, scope, notebook)
                seconds = round(time.monotonic() - started, 1)
                replay = diagnosis.replay and structs.replace(diagnosis.replay, folder=str(saved or folder.capture))
                diagnosis = structs.replace(
                    diagnosis, command=command, workload=workload, torch=torch, seconds=seconds, replay=replay
                )
                diagnosis = structs.replace(diagnosis, flags=options.checks.checking.flags)
                with progress.paused():
                    console.print(diagnosis_text(diagnosis, folder.path))
                _store(diagnosis, folder)
                is_done = command == "crossref" or scope.culprit_only or notebook.interrupted
                goes_on, told = diagnosis.verdict is Verdict.FAULT and not is_done, len(diagnosis.notes)
                if goes_on:
                    diagnosis = follow_up(
                        lab, notebook, diagnosis, folder, options.reduce_seconds, compare=scope.compare
                    )
            if goes_on:
                console.print(sequel_text(diagnosis, folder.path, diagnosis.notes[told:]))
                _store(diagnosis := structs.replace(diagnosis, seconds=round(time.monotonic() - started, 1)), folder)
        skip = "--culprit-only leaves out the traced run" if scope.culprit_only else ""
        if notebook.first and not diagnosis.replay and not is_affordable(notebook.first, scope):
            skip = skip or "the script is run again only if it is quick, or with --confirm"
        if notebook.interrupted or launcher.cancelled.is_set() or pool.seconds_left <= 0:
            skip = "the search was cut short"
        write_report(diagnosis, folder, min(limits.timeout or FIRST_TIMEOUT, pool.seconds_left), options.checks, skip)
    return diagnosis


def _store(diagnosis: Diagnosis, folder: Folder) -> None:
    if diagnosis.proof:
        folder.write(FAILING_PLAN, stored(diagnosis.proof.failing))
        folder.write(PASSING_PLAN, stored(diagnosis.proof.passing))
    folder.write("diagnosis.json", msgspec.json.format(msgspec.json.encode(diagnosis)) + b"\n")
