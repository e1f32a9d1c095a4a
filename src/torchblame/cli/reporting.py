"""Writes the files of a trace, and the report.html that follows a diagnosis."""

import click
from msgspec.structs import replace

from torchblame.model.diagnosis import Diagnosis, Verdict
from torchblame.model.errors import UsageError
from torchblame.model.plan import Plan, Watch
from torchblame.model.trace import Trace, stored
from torchblame.probes import journal
from torchblame.probes.folder import REPORT, TRACE, Folder
from torchblame.probes.tracing import traced
from torchblame.report.html import Findings, page
from torchblame.report.html.plot import Reading
from torchblame.report.html.proof import Probe
from torchblame.report.text import printable
from torchblame.report.tracefiles import files_of

_SCRIPTS = ("workaround.py", "repro.py")


def store_trace(trace: Trace, folder: Folder) -> Trace:
    """Returns the trace with a note on any file that could not be made."""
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


def write_report(
    diagnosis: Diagnosis, folder: Folder, timeout: float | None, *, culprit_only: bool, interrupted: bool
) -> None:
    """The verdict is out by now, and nothing that goes wrong here changes it."""
    try:
        probes = [(entry.request, entry.outcome) for entry in journal.read(folder.journal)[1]]
        untraced = _why_not_to_trace(diagnosis, probes, culprit_only=culprit_only, interrupted=interrupted)
        trace = None if untraced else store_trace(_trace_failure(diagnosis, folder, timeout), folder)
        paths = (folder.path / name for name in _SCRIPTS)
        scripts = {path.name: path.read_text(errors="replace") for path in paths if path.is_file()}
        findings = Findings(diagnosis, folder.path, probes, scripts, _kernel_errors(diagnosis), untraced)
        folder.write(REPORT, page(trace, findings))
    except (UsageError, OSError, KeyboardInterrupt) as error:
        click.echo(printable(f"torchblame could not write {REPORT}: {str(error) or 'interrupted'}"), err=True)


def _why_not_to_trace(diagnosis: Diagnosis, probes: list[Probe], *, culprit_only: bool, interrupted: bool) -> str:
    if culprit_only:
        return "--culprit-only leaves out the traced run"
    if interrupted:
        return "the search was cut short"
    if diagnosis.verdict is Verdict.FAILS_WITHOUT_COMPILE:
        return "the script fails without the compiler"
    return "" if any(outcome.backends for _, outcome in probes) or diagnosis.culprits else "no graph was compiled"


def _trace_failure(diagnosis: Diagnosis, folder: Folder, timeout: float | None) -> Trace:
    assert diagnosis.workload is not None
    click.echo("Tracing one more run for the report. Ctrl-C ends it early.", err=True)
    plan = replace(diagnosis.proof.failing if diagnosis.proof else Plan(), watch=(Watch.TRACE,))
    trace, outcome = traced(diagnosis.workload, folder.scratch, plan, timeout)
    if diagnosis.proof and diagnosis.failure and outcome.passed:
        trace = replace(trace, notes=(*trace.notes, _PASSED))
    return trace


_PASSED = "The traced run passed. The failure may come and go, or may need the graph caches, which tracing bypasses."


def _kernel_errors(diagnosis: Diagnosis) -> list[Reading]:
    return [Reading(k.kernel, k.ops, k.sources, k.error, k.wrong) for k in getattr(diagnosis, "kernels", ())]
