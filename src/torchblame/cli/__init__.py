"""The command line: arguments in, exit status out. The module's own names are internal.

Each command imports what it needs only when it runs, which keeps `--help` quick.
"""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import click

from torchblame import debug_log
from torchblame.cli.arguments import (
    Group,
    WorkloadCommand,
    checking_options,
    kinds,
    minutes,
    out_option,
    probing_options,
    repeat_option,
    scope_options,
    search_options,
    size,
    timeout_option,
    tolerance_options,
)
from torchblame.model.checks.comparison import Checking
from torchblame.model.checks.options import CheckOptions
from torchblame.model.decisions.kinds import Kind, Stage
from torchblame.model.programs import capture
from torchblame.model.workload import Form, Workload

if TYPE_CHECKING:
    from torchblame.driver.investigate.scope import Scope

_MIB = 1 << 20
_plan_option = click.option("--plan", type=click.Path(path_type=Path), metavar="FILE", help="A plan that `run` wrote.")


@click.group(cls=Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="torchblame", prog_name="torchblame")
def main() -> None:
    """Find the torch.compile decision, and the source line, that breaks your program."""


@main.command(cls=WorkloadCommand)
@probing_options
@search_options
@checking_options
@click.option("--no-compare", is_flag=True, help="Do not compare calls with eager, and capture none.")
@click.option(
    "--capture-limit",
    type=size,
    default=capture.DEFAULT_LIMIT // _MIB,
    show_default=True,
    metavar="MIB",
    help="Do not capture a call that is larger.",
)
@click.option(
    "--confirm/--no-confirm",
    default=None,
    help="Start the script again to confirm the cure. [default: if it took at most a minute, and left no trace]",
)
@click.option("--go-on", is_flag=True, help="Put the cure into force in the held job, and let that run to its end.")
def run(workload: Workload, no_compare: bool, confirm: bool | None, go_on: bool, **options: Any) -> None:
    """Find what makes a script fail under torch.compile.

    The script is run unedited. It fails if it exits with a status other than 0, or if a compiled call disagrees
    with eager. Where it can, the search holds the job at that call and probes it there, so it starts only once.

    \b
    Exit status: 0 healthy or expected difference, 1 fault, 2 wrong usage,
                 3 fails without the compiler, 4 inconclusive.
    """
    checks = _checks(options)
    if no_compare and checks != CheckOptions():
        raise click.UsageError("--no-compare cannot go with options that say how to compare.")
    if go_on and (no_compare or options["ray"]):
        raise click.UsageError("--go-on needs the job to be held, which it is not with --no-compare or --ray.")
    if go_on and (options["resume"] or options["repeat"] > 1):
        raise click.UsageError("--go-on cannot go with --resume or --repeat: only a job's first start keeps its files.")
    whole = checks.checking.whole_callable
    scope = _scope(options, compare=not no_compare, whole_callable=whole, confirm=confirm, go_on=go_on)
    _diagnose("run", workload, scope=scope, checks=checks, **options)


@main.command()
@probing_options
@search_options
@tolerance_options
@click.option("--once", is_flag=True, help="Only make the call, and exit with 1 if it goes wrong.")
@_plan_option
@click.option("--show", is_flag=True, help="Print the code that would be run, and run nothing.")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
def replay(folder: Path, once: bool, plan: Path | None, show: bool, **options: Any) -> None:
    """Diagnose a captured call, without its script.

    A capture is code: it holds the graph, and the script's own ops and patches. Replay only one that you trust.
    """
    folder = folder / capture.FOLDER if (folder / capture.FOLDER).is_dir() else folder
    workload, checks = Workload(Form.SCRIPT, str(folder), (), os.getcwd()), _checks(options)
    if show:
        from torchblame.driver.report.text import printable
        from torchblame.model.programs.script import replay_script

        script = replay_script(capture.load(folder).program, [str(folder / capture.TENSORS)])
        click.echo(printable(script.text), nl=False)
    elif once or plan:
        from torchblame.cli.probe import replay_once

        sys.exit(replay_once(workload, options["out"], plan, checks))
    else:
        if (options["out"] / capture.FOLDER).exists():  # The results there are those of the script, and say more.
            options["out"] /= "replay"
        _diagnose("replay", workload, scope=_scope(options), checks=checks, **options)


def _checks(options: dict[str, Any]) -> CheckOptions:
    """Takes the options of the comparison out of those given, and returns them."""
    checking = Checking(
        options.pop("check_first", None),
        options.pop("check_every", 1),
        options.pop("rtol"),
        options.pop("atol"),
        whole_callable=options.pop("whole_callable", False),
    )
    return CheckOptions(checking=checking)


def _scope(options: dict[str, Any], **more: Any) -> "Scope":
    from torchblame.driver.investigate.scope import Scope
    from torchblame.model.decisions.settings import parse_setting

    stage, only, tries = (options.pop(name) for name in ("stage", "only", "tries"))
    settings = tuple(map(parse_setting, tries))
    return Scope(
        Stage(stage) if stage else None, frozenset(map(Kind, only)), settings, options.pop("culprit_only"), **more
    )


@main.command(cls=WorkloadCommand)
@probing_options
@click.option(
    "--scope", type=click.Choice(["all", "custom"]), default="all", show_default=True, help="Which ops to check."
)
@click.option("--ignore", multiple=True, metavar="OP", help="Leave out an op, such as aten.add or 'mylib.*'.")
def crossref(workload: Workload, scope: Literal["all", "custom"], ignore: tuple[str, ...], **probing: Any) -> None:
    """Compare every op's fake kernel with what the real op does."""
    _diagnose("crossref", workload, checks=CheckOptions(scope, ignore), **probing)


def _diagnose(
    command: str, workload: Workload, timeout: float | None, jobs: int | None, budget: float | None, **options: Any
) -> NoReturn:
    from torchblame.driver.run.allowance import Limits
    from torchblame.driver.run.processes.stdin import repeatable_input
    from torchblame.driver.session.diagnosing import Options, diagnose

    capture_limit = int(options.pop("capture_limit", capture.DEFAULT_LIMIT / _MIB) * _MIB)
    limits = Limits(timeout, jobs, budget and budget * 60, capture_limit, "scope" in options and options["scope"].go_on)
    diagnosis = diagnose(command, workload, Options(limits=limits, input=repeatable_input(), **options))
    sys.exit(diagnosis.verdict.exit_status)


@main.command(cls=WorkloadCommand)
@out_option
@click.option("--budget", type=minutes, metavar="MINUTES", help="End the job after this long, with what is known.")
@click.option(
    "--confirm/--no-confirm",
    default=None,
    help="Start the job again to try a setting. [default: if it took at most a minute, and left no trace]",
)
def slow(workload: Workload, out: Path, budget: float | None, confirm: bool | None) -> None:
    """Find why compiling did not pay, what each cause costs, and what cures it.

    The script is run unedited, and its time is accounted for.

    \b
    Exit status: 0 healthy, 1 slow, 2 wrong usage, 3 fails without the compiler, 4 inconclusive.
    """
    from torchblame.driver.run.processes.stdin import repeatable_input
    from torchblame.driver.session.slowness import SpeedOptions, diagnose_speed

    options = SpeedOptions(out, budget and budget * 60, confirm, repeatable_input())
    sys.exit(diagnose_speed(workload, options).verdict.exit_status)


@main.command(cls=WorkloadCommand)
@out_option
@timeout_option
def trace(workload: Workload, out: Path, timeout: float | None) -> None:
    """Record and draw what the compiler did, from source line to kernel.

    The script is run once. Exit status: 0 if a graph was recorded, even if the script failed; 4 if none was.
    """
    from torchblame.driver.session.tracing import trace_workload

    sys.exit(trace_workload(workload, out, timeout))


@main.command(cls=WorkloadCommand)
@out_option
@timeout_option
@click.option("--only", type=kinds, multiple=True, metavar="KIND", help="List only decisions of this kind.")
def decisions(workload: Workload, out: Path, timeout: float | None, only: tuple[str, ...]) -> None:
    """Run a script once, and list the decisions that can be switched off for it.

    It is an ordinary run, which writes the job's files. Exit status: 0, or 4 if nothing was compiled.
    """
    from torchblame.cli.decisions import list_decisions

    sys.exit(list_decisions(workload, out, timeout, frozenset(map(Kind, only))))


@main.command(cls=WorkloadCommand)
@out_option
@_plan_option
@checking_options
@click.option("--off", multiple=True, metavar="ID", help="Also switch off this decision, as `decisions` lists it.")
@click.option("--compare", is_flag=True, help="Compare calls with eager, and exit with 1 at the first that is wrong.")
def probe(
    workload: Workload, out: Path, plan: Path | None, off: tuple[str, ...], compare: bool, **checking: Any
) -> None:
    """Run a script once under a plan, with its own output and exit status."""
    from torchblame.cli.probe import run_once

    sys.exit(run_once(workload, out, plan, off, _checks(checking), compare=compare))


@main.command()
@out_option
@repeat_option
@scope_options
@click.option("--resume", is_flag=True, help="Show the step of the search that is under way.")
def start(
    out: Path, resume: bool, repeat: int, stage: str | None, only: tuple[str, ...], tries: tuple[str, ...]
) -> None:
    """Begin a search in which you launch and judge each run.

    Each step prints the setting to launch the job with. Processes without it are untouched.
    """
    from torchblame.cli import byhand

    words = [f"--repeat={repeat}", *([f"--stage={stage}"] if stage else [])]
    words += [*(f"--only={kind}" for kind in only), *(f"--try={setting}" for setting in tries)]
    sys.exit(byhand.start(out, words, _options_of_start, resume=resume))


def _options_of_start(words: Sequence[str]) -> tuple["Scope", int]:
    options = start.make_context("start", [*words, *(["--verbose"] if debug_log.is_verbose else [])]).params
    return _scope(options | {"culprit_only": True}), options["repeat"]


def _judging(name: str, is_good: bool | None, help: str) -> None:
    @main.command(name, help=help)
    @out_option
    def judge(out: Path) -> None:
        from torchblame.cli import byhand

        sys.exit(byhand.judge(out, is_good, _options_of_start))


_judging("good", True, "Say that this step's run was right.")
_judging("bad", False, "Say that this step's run showed the fault.")
_judging("skip", None, "Say that this step cannot be tested.")


@main.command()
@out_option
def end(out: Path) -> None:
    """End a search by hand, with what is known."""
    from torchblame.cli import byhand

    byhand.end(out, _options_of_start)


@main.command()
@out_option
def demo(out: Path) -> None:
    """Diagnose a bundled example. Exits with 0 when it is solved."""
    from torchblame.cli.demo import solve_example

    sys.exit(0 if solve_example(out) else 1)
