"""The command line: arguments in, exit status out. The module's own names are internal.

Each command imports what it needs only when it runs, which keeps `--help` quick.
"""

import sys
from pathlib import Path

import click

from torchblame import __version__
from torchblame.cli.arguments import Group, WorkloadCommand, out_option, timeout_option
from torchblame.model.decision import Kind, Stage
from torchblame.model.workload import Workload

_KINDS = click.Choice([kind.value for kind in Kind])
_STAGES = click.Choice([stage.value for stage in Stage])


@click.group(cls=Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="torchblame")
def main() -> None:
    """Find the torch.compile decision, and the source line, that breaks your program."""


@main.command(cls=WorkloadCommand)
@out_option
@timeout_option
@click.option(
    "--repeat", type=click.IntRange(1), default=1, metavar="N", help="Try each plan N times, for a flaky failure."
)
@click.option(
    "--jobs", type=click.IntRange(1), metavar="N", help="Probes to run at once. [default: by cores and memory]"
)
@click.option("--budget", type=click.FloatRange(0, min_open=True), metavar="MINUTES", help="Stop after this long.")
@click.option("--resume", is_flag=True, help="Go on from the journal in the output folder.")
@click.option("--culprit-only", is_flag=True, help="Stop once the culprit is proven.")
@click.option("--stage", type=_STAGES, metavar="STAGE", help=f"Search only this stage: {', '.join(_STAGES.choices)}.")
@click.option("--only", type=_KINDS, multiple=True, metavar="KIND", help=f"Search only: {', '.join(_KINDS.choices)}.")
@click.option("--try", "tries", multiple=True, metavar="NAMESPACE.NAME=VALUE", help="Also try this setting.")
def run(
    workload: Workload,
    out: Path,
    timeout: float | None,
    repeat: int,
    jobs: int | None,
    budget: float | None,
    resume: bool,
    culprit_only: bool,
    stage: str | None,
    only: tuple[str, ...],
    tries: tuple[str, ...],
) -> None:
    """Find what makes a script fail under torch.compile.

    The script is run many times, unedited. It must exit with a status other than 0 when it goes wrong.

    \b
    Exit status: 0 healthy or expected difference, 1 fault, 2 wrong usage,
                 3 fails without the compiler, 4 inconclusive.
    """
    from torchblame.cli.run import diagnose
    from torchblame.investigate.findings import Scope
    from torchblame.model.settings import parse_setting
    from torchblame.probes.pool import Limits

    scope = Scope(
        Stage(stage) if stage else None, frozenset(map(Kind, only)), tuple(map(parse_setting, tries)), culprit_only
    )
    limits = Limits(timeout, jobs, budget and budget * 60)
    sys.exit(diagnose(workload, out, scope, limits, repeat=repeat, resume=resume).verdict.exit_status)


@main.command(cls=WorkloadCommand)
@out_option
@timeout_option
@click.option("--only", type=_KINDS, multiple=True, metavar="KIND", help="List only decisions of this kind.")
def decisions(workload: Workload, out: Path, timeout: float | None, only: tuple[str, ...]) -> None:
    """List the decisions that can be switched off for a script."""
    from torchblame.cli.decisions import list_decisions

    sys.exit(list_decisions(workload, out, timeout, frozenset(map(Kind, only))))


@main.command(cls=WorkloadCommand)
@out_option
@click.option("--plan", type=click.Path(path_type=Path), metavar="FILE", help="A plan that `run` wrote.")
@click.option("--off", multiple=True, metavar="ID", help="Also switch off this decision, as `decisions` lists it.")
def probe(workload: Workload, out: Path, plan: Path | None, off: tuple[str, ...]) -> None:
    """Run a script once under a plan, with its own output and exit status."""
    from torchblame.cli.probe import run_by_hand

    sys.exit(run_by_hand(workload, out, plan, off))


@main.command()
@out_option
def demo(out: Path) -> None:
    """Diagnose a bundled example. Exits with 0 when it is solved."""
    from torchblame.cli.demo import solve_example

    sys.exit(0 if solve_example(out) else 1)
