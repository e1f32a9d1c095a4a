"""The command line: arguments in, exit status out. The module's own names are internal.

Each command imports what it needs only when it runs, which keeps `--help` quick.
"""

import sys
from pathlib import Path
from typing import Any, Literal, NoReturn

import click

from torchblame import __version__
from torchblame.cli.arguments import Group, WorkloadCommand, out_option, probing_options, timeout_option
from torchblame.model.decision import Kind, Stage
from torchblame.model.workload import Workload

_KINDS = click.Choice([kind.value for kind in Kind])
_STAGES = click.Choice([stage.value for stage in Stage])


@click.group(cls=Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="torchblame")
def main() -> None:
    """Find the torch.compile decision, and the source line, that breaks your program."""


@main.command(cls=WorkloadCommand)
@probing_options
@click.option("--culprit-only", is_flag=True, help="Stop once the culprit is proven.")
@click.option("--stage", type=_STAGES, metavar="STAGE", help=f"Search only this stage: {', '.join(_STAGES.choices)}.")
@click.option("--only", type=_KINDS, multiple=True, metavar="KIND", help=f"Search only: {', '.join(_KINDS.choices)}.")
@click.option("--try", "tries", multiple=True, metavar="NAMESPACE.NAME=VALUE", help="Also try this setting.")
def run(
    workload: Workload,
    culprit_only: bool,
    stage: str | None,
    only: tuple[str, ...],
    tries: tuple[str, ...],
    **probing: Any,
) -> None:
    """Find what makes a script fail under torch.compile.

    The script is run many times, unedited. It must exit with a status other than 0 when it goes wrong.

    \b
    Exit status: 0 healthy or expected difference, 1 fault, 2 wrong usage,
                 3 fails without the compiler, 4 inconclusive.
    """
    from torchblame.investigate.findings import Scope
    from torchblame.model.settings import parse_setting

    settings = tuple(map(parse_setting, tries))
    scope = Scope(Stage(stage) if stage else None, frozenset(map(Kind, only)), settings, culprit_only)
    _diagnose("run", workload, scope=scope, **probing)


@main.command(cls=WorkloadCommand)
@probing_options
@click.option(
    "--scope", type=click.Choice(["all", "custom"]), default="all", show_default=True, help="Which ops to check."
)
@click.option("--ignore", multiple=True, metavar="OP", help="Leave out an op, such as aten.add or 'mylib.*'.")
def crossref(workload: Workload, scope: Literal["all", "custom"], ignore: tuple[str, ...], **probing: Any) -> None:
    """Compare every op's fake kernel with what the real op does."""
    from torchblame.model.checks import CheckOptions

    _diagnose("crossref", workload, checks=CheckOptions(scope, ignore), **probing)


def _diagnose(
    command: str, workload: Workload, timeout: float | None, jobs: int | None, budget: float | None, **options: Any
) -> NoReturn:
    from torchblame.cli.run import Options, diagnose
    from torchblame.probes.pool import Limits

    limits = Limits(timeout, jobs, budget and budget * 60)
    sys.exit(diagnose(command, workload, Options(limits=limits, **options)).verdict.exit_status)


@main.command(cls=WorkloadCommand)
@out_option
@timeout_option
def trace(workload: Workload, out: Path, timeout: float | None) -> None:
    """Record and draw what the compiler did, from source line to kernel.

    The script is run once. Exit status: 0 if a graph was recorded, even if the script failed; 4 if none was.
    """
    from torchblame.cli.trace import trace_workload

    sys.exit(trace_workload(workload, out, timeout))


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
