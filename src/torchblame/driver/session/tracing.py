"""One recorded run, and the files that show it."""

import signal
from pathlib import Path

import click
from rich.console import Console

from torchblame.driver.report.html import page
from torchblame.driver.report.text import printable
from torchblame.driver.report.tracetext import trace_text
from torchblame.driver.run import preflight
from torchblame.driver.run.folder import Folder, claimed
from torchblame.driver.run.processes.launcher import launching
from torchblame.driver.run.processes.stdin import repeatable_input
from torchblame.driver.run.tracing import traced
from torchblame.driver.session.earlier import tell_where
from torchblame.driver.session.results import store_trace
from torchblame.model.decisions.plan import TRACED
from torchblame.model.diagnosis import Verdict
from torchblame.model.errors import UsageError
from torchblame.model.results import REPORT, TRACE
from torchblame.model.trace import Trace
from torchblame.model.workload import Workload


def trace_workload(workload: Workload, out: Path, timeout: float | None) -> int:
    preflight.check_workload(workload)
    preflight.torch_version()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with claimed(out, replacing=(TRACE, REPORT)) as folder:
        tell_where(folder.set_aside((TRACE, REPORT)))
        click.echo(printable(f"Tracing one run of {workload.target}."), err=True)
        with launching(workload, folder.scratch, warm=False, input=repeatable_input()) as launcher:
            trace, outcome = traced(launcher, workload, TRACED, timeout)
        preflight.check_first_run(outcome)
        trace = write_trace(trace, folder)
    if not outcome.passed and outcome.output:
        click.echo(f"The script's output ended with:\n{printable(outcome.output).rstrip()}\n", err=True)
    Console(soft_wrap=True).print(trace_text(trace, folder.path))
    return 0 if trace.graphs else Verdict.INCONCLUSIVE.exit_status


def write_trace(trace: Trace, folder: Folder) -> Trace:
    try:
        trace = store_trace(trace, folder)
        folder.write(REPORT, page(trace))
    except OSError as error:
        raise UsageError(f"cannot write to {folder.path}: {error.strerror}.") from error
    return trace
