"""Writes the files of a diagnosis and of a trace, and the report.html that shows them."""

import traceback
from dataclasses import dataclass
from pathlib import Path

import click
import msgspec
from msgspec.structs import replace
from rich.console import Console

from torchblame.driver.report.html import PageFacts, page
from torchblame.driver.report.html.proof import RecordedProbe
from torchblame.driver.report.secrets import masked
from torchblame.driver.report.text import labelled, printable, short
from torchblame.driver.report.tracefiles import files_of
from torchblame.driver.run import journal
from torchblame.driver.run.folder import Folder
from torchblame.driver.run.processes.launcher import Launcher
from torchblame.driver.run.tracing import traced
from torchblame.model.decisions import plan as plan_files
from torchblame.model.decisions.plan import Plan, Rung
from torchblame.model.diagnosis import Diagnosis, Verdict
from torchblame.model.errors import UsageError
from torchblame.model.results import DIAGNOSIS, FAILING_PLAN, PASSING_PLAN, REPORT, REPRO, TRACE, WORKAROUND
from torchblame.model.trace import Trace, stored

_PASSED = "The traced run passed. The failure may come and go, or may need the graph caches, which tracing bypasses."


@dataclass(frozen=True)
class Tracing:
    launcher: Launcher
    timeout: float


def store_trace(trace: Trace, folder: Folder) -> Trace:
    """Writes its files, and returns the trace as stored, with a note on any file that could not be made."""
    trace = masked(trace, trace.workload)
    files, missing = files_of(trace)
    notes = [missing] if missing else []
    try:
        for name, content in files.items():
            folder.write(name, content)
    except (UsageError, OSError) as error:
        notes.append(f"The files of the graphs are incomplete: {error}")
    trace = replace(trace, notes=(*trace.notes, *notes))
    folder.write(TRACE, stored(trace))
    return trace


def store_diagnosis(diagnosis: Diagnosis, folder: Folder) -> None:
    diagnosis = masked(diagnosis, diagnosis.workload)
    try:
        if diagnosis.proof:
            folder.write(FAILING_PLAN, plan_files.stored(diagnosis.proof.failing))
            folder.write(PASSING_PLAN, plan_files.stored(diagnosis.proof.passing))
        folder.write(DIAGNOSIS, msgspec.json.format(msgspec.json.encode(diagnosis)) + b"\n")
    except OSError as error:
        click.echo(f"torchblame could not write {DIAGNOSIS}: {error.strerror}. Run again with --resume.", err=True)


def write_report(diagnosis: Diagnosis, folder: Folder, record: Path, console: Console, tracing: Tracing | str) -> None:
    """Writes report.html, and never raises, since the verdict is out. `tracing` may be a reason to trace no run."""
    try:
        probes = [(entry.request, entry.outcome) for entry in journal.read(record)[1]]
        trace, untraced = None, tracing if isinstance(tracing, str) else _nothing_to_trace(diagnosis, probes)
        if isinstance(tracing, Tracing) and not untraced:
            try:
                trace = store_trace(_trace_failure(diagnosis, tracing), folder)
            except Exception as error:
                untraced = f"the traced run could not be made: {_explained(error)}"
        paths = (folder.path / name for name in (WORKAROUND, REPRO))
        scripts = {path.name: path.read_text(errors="replace") for path in paths if path.is_file()}
        diagnosis, probes, scripts, untraced = masked((diagnosis, probes, scripts, untraced), diagnosis.workload)
        report = folder.write(REPORT, page(trace, PageFacts(diagnosis, folder.path, probes, scripts, untraced)))
        console.print(labelled([("report", short(report))]))
    except (Exception, KeyboardInterrupt) as error:
        click.echo(printable(f"torchblame could not write {REPORT}: {_explained(error)}."), err=True)


def _explained(error: BaseException) -> str:
    if not isinstance(error, (UsageError, OSError, KeyboardInterrupt)):
        traceback.print_exception(error)  # A bug of ours, which must not take the place of the verdict's exit status.
    return "it was interrupted" if isinstance(error, KeyboardInterrupt) else str(error).rstrip(".")


def _nothing_to_trace(diagnosis: Diagnosis, probes: list[RecordedProbe]) -> str:
    if diagnosis.verdict is Verdict.FAILS_WITHOUT_COMPILE:
        return "the script fails without the compiler"
    return "" if diagnosis.proof or any(outcome.backends for _, outcome in probes) else "no graph was compiled"


def _trace_failure(diagnosis: Diagnosis, tracing: Tracing) -> Trace:
    """Traces the compile as written: on the capture if there is one, since the script may take hours to go wrong."""
    assert diagnosis.workload is not None
    click.echo("Tracing one more run for the report. Ctrl-C ends it early.", err=True)
    plan = replace(diagnosis.proof.failing, rung=Rung.FULL, off=(), closed=(), on=()) if diagnosis.proof else Plan()
    captured = Path(diagnosis.replay.folder) if diagnosis.replay and diagnosis.replay.folder else None
    if diagnosis.command == "replay":
        captured = Path(diagnosis.workload.target).absolute()
    trace, outcome = traced(tracing.launcher, diagnosis.workload, plan, tracing.timeout, captured)
    if diagnosis.proof and outcome.passed:
        trace = replace(trace, notes=(*trace.notes, _PASSED))
    return trace
