"""`torchblame trace` and `torchblame.trace()`: one recorded run, and the files that show it."""

import os
import signal
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import click
from msgspec.structs import replace
from rich.console import Console

from torchblame.driver.report.html import page
from torchblame.driver.report.text import printable
from torchblame.driver.report.tracetext import trace_text
from torchblame.driver.run import preflight
from torchblame.driver.run.folder import Folder, claimed
from torchblame.driver.run.hosts.launcher import launching
from torchblame.driver.run.processes.stdin import repeatable_input
from torchblame.driver.run.tracing import traced
from torchblame.driver.session.earlier import tell_where
from torchblame.driver.session.results import store_trace
from torchblame.model.decisions.plan import TRACED
from torchblame.model.diagnosis import Verdict
from torchblame.model.errors import UsageError
from torchblame.model.protocol.spec import SPEC_VARIABLE
from torchblame.model.results import REPORT, TRACE
from torchblame.model.trace import Trace, assembled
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
        trace = _write(trace, folder)
    if not outcome.passed and outcome.output:
        click.echo(f"The script's output ended with:\n{printable(outcome.output).rstrip()}\n", err=True)
    Console(soft_wrap=True).print(trace_text(trace, folder.path))
    return 0 if trace.graphs else Verdict.INCONCLUSIVE.exit_status


@contextmanager
def trace_block(directory: str | os.PathLike[str]) -> Iterator[None]:
    from torchblame.target.failures import describe
    from torchblame.target.trace import recording

    if SPEC_VARIABLE in os.environ:  # A torchblame command is running this script, and writes its own trace.
        yield
        return
    pieces: list[bytes] = []
    failure = None
    with ExitStack() as stack:
        try:
            folder = stack.enter_context(claimed(Path(directory, _own_subfolder()), replacing=(TRACE, REPORT)))
            tell_where(folder.set_aside((TRACE, REPORT)))
        except UsageError as error:
            raise ValueError(str(error).replace("another --out", "another folder")) from None
        try:
            with recording(pieces.append):
                yield
        except Exception as error:
            failure = describe(error)
            raise
        finally:
            try:
                trace = replace(assembled(pieces), failure=failure)
                _write(trace if trace.graphs else replace(trace, notes=(*trace.notes, _NOTHING_IN_BLOCK)), folder)
            except Exception as error:  # It must not end the program, or hide the program's own exception.
                warnings.warn(f"torchblame could not write the trace to {folder.path}: {error}", stacklevel=3)


def _own_subfolder() -> str:
    """The ranks of one job cannot share a folder."""
    rank = os.environ.get("RANK", "")
    return f"rank-{rank}" if rank.isdigit() and os.environ.get("WORLD_SIZE", "1") != "1" else ""


_NOTHING_IN_BLOCK = "No graph was compiled in the block. To compile earlier ones again, call torch.compiler.reset()."


def _write(trace: Trace, folder: Folder) -> Trace:
    try:
        trace = store_trace(trace, folder)
        folder.write(REPORT, page(trace))
    except OSError as error:
        raise UsageError(f"cannot write to {folder.path}: {error.strerror}.") from error
    return trace
