"""`torchblame decisions`: one run, and what the compiler chose in it."""

from pathlib import Path

import click
from rich.console import Console

from torchblame.driver.report.text import decisions_text
from torchblame.driver.run import preflight
from torchblame.driver.run.allowance import FIRST_TIMEOUT
from torchblame.driver.run.folder import claimed
from torchblame.driver.run.processes.launcher import launching
from torchblame.driver.run.processes.stdin import repeatable_input
from torchblame.model.decisions.kinds import KINDS, Kind
from torchblame.model.decisions.plan import Plan
from torchblame.model.diagnosis import Verdict
from torchblame.model.protocol.probing import Request
from torchblame.model.workload import Workload


def list_decisions(workload: Workload, out: Path, timeout: float | None, kinds: frozenset[Kind]) -> int:
    preflight.check_workload(workload)
    preflight.torch_version()
    with (
        claimed(out, replacing=()) as folder,
        launching(workload, folder.scratch, warm=False, input=repeatable_input()) as launcher,
    ):
        outcome = launcher.launch(Request(Plan()), timeout or FIRST_TIMEOUT)
    preflight.check_first_run(outcome)
    Console(soft_wrap=True).print(decisions_text(outcome.of(*(kinds or KINDS))), end="")
    for what in outcome.unavailable:
        click.echo(f"Unavailable in this torch: {what}.", err=True)
    if not outcome.passed:
        click.echo(
            f"The script ended early, so later decisions may be missing: {outcome.void or outcome.failure}", err=True
        )
    if not outcome.decisions:
        click.echo("The script compiled nothing.", err=True)
        return Verdict.INCONCLUSIVE.exit_status
    return 0
