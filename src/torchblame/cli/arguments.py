"""What the commands have in common: how a workload is written, and how wrong usage is reported."""

import functools
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from torchblame import debug_log
from torchblame.model.decisions.kinds import KINDS, Stage
from torchblame.model.errors import UsageError
from torchblame.model.results import DEFAULT_FOLDER
from torchblame.model.workload import Form, Workload

_LARGEST = 1e9
"""No clock or count of bytes overflows with this many seconds, minutes or MiB."""


def _timeout(context: click.Context, option: click.Parameter, seconds: float | None) -> float | None:
    if seconds is not None and math.isnan(seconds):
        raise click.BadParameter("nan is not a number of seconds.")
    return seconds and min(seconds, _LARGEST)


Callback = Callable[..., None]


def _together(*options: Callable[[Callback], Callback]) -> Callable[[Callback], Callback]:
    return lambda command: functools.reduce(lambda inner, option: option(inner), reversed(options), command)


_out = click.option(
    "--out",
    type=click.Path(path_type=Path),
    default=DEFAULT_FOLDER,
    show_default=True,
    metavar="DIR",
    help="The folder for results and all other state.",
)
_verbose = click.option(
    "--verbose",
    is_flag=True,
    expose_value=False,
    callback=lambda context, option, value: setattr(debug_log, "is_verbose", value),
    help="Show torchblame's debug log as it is written.",
)
out_option = _together(_out, _verbose)
timeout_option = click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    callback=_timeout,
    metavar="SECONDS",
    help="End a probe that takes longer, as a hang. [default: 1800, or ten times the first run if that is longer]",
)


class _Size(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number if number <= _LARGEST else self.fail(f"{value} is more than {_LARGEST:g}.", param, ctx)


count, minutes, size = click.IntRange(1), _Size(0, min_open=True), _Size(0)
kinds = click.Choice([kind.value for kind in KINDS])
_stages = click.Choice([stage.value for stage in Stage])

scope_options = _together(
    click.option(
        "--stage", type=_stages, metavar="STAGE", help=f"Search only this stage: {', '.join(_stages.choices)}."
    ),
    click.option("--only", type=kinds, multiple=True, metavar="KIND", help="Search only this kind of decision."),
    click.option("--try", "tries", multiple=True, metavar="NAMESPACE.NAME=VALUE", help="Also try this setting."),
)
search_options = _together(
    click.option("--culprit-only", is_flag=True, help="Stop once the culprit is proven: no workaround or repro."),
    click.option(
        "--reduce-seconds",
        type=size,
        default=120,
        show_default=True,
        metavar="SECONDS",
        help="How long to shrink the repro.",
    ),
    click.option(
        "--against",
        multiple=True,
        metavar="PYTHON",
        help="Also run the repro with this Python, which has another torch.",
    ),
    scope_options,
)
tolerance_options = _together(
    click.option(
        "--rtol",
        type=size,
        metavar="X",
        help="Allow this difference, relative to the tensor's scale. [default: only rounding]",
    ),
    click.option("--atol", type=size, metavar="X", help="Allow this difference in every element."),
)
checking_options = _together(
    click.option("--check-first", type=count, metavar="N", help="Compare only the first N calls of each function."),
    click.option("--check-every", type=count, default=1, metavar="N", help="Compare only every Nth call."),
    tolerance_options,
    click.option("--whole-callable", is_flag=True, help="Also call the original function, to check Dynamo's tracing."),
)
repeat_option = click.option(
    "--repeat", type=count, default=1, metavar="N", help="Try each plan N times, for a flaky failure."
)
probing_options = _together(
    out_option,
    timeout_option,
    repeat_option,
    click.option("--jobs", type=count, metavar="N", help="Probes to run at once. [default: by cores and memory]"),
    click.option("--budget", type=minutes, metavar="MINUTES", help="Stop after this long, with what is known."),
    click.option("--resume", is_flag=True, help="Go on with the last search, if the job and torch are unchanged."),
    click.option(
        "--allow-writes", is_flag=True, help="Start the script again even if its files cannot be put back afterwards."
    ),
    click.option("--ray", metavar="ADDRESS", help="Send probes to this Ray cluster."),
)
"""Those of every command that runs the script many times."""


class _WrongUsage(click.ClickException):
    exit_code = 2


class Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            if os.name != "posix":
                raise UsageError("torchblame needs Linux or macOS. On Windows, run it under WSL.")
            return super().invoke(ctx)
        except UsageError as error:
            raise _WrongUsage(str(error)) from None


class WorkloadCommand(click.Command):
    """Takes `SCRIPT`, `-m MODULE` or `-- COMMAND` after its options. All that follows belongs to the workload."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        takes_value = {
            name
            for option in self.params
            if isinstance(option, click.Option) and not option.is_flag
            for name in option.opts
        }
        start = 0
        while start < len(args) and args[start].startswith("-") and args[start] not in ("-m", "--"):
            start += 2 if args[start] in takes_value else 1
        super().parse_args(ctx, args[:start])
        words = args[start:]
        form = {"-m": Form.MODULE, "--": Form.COMMAND}.get(words[0] if words else "", Form.SCRIPT)
        words = words if form is Form.SCRIPT else words[1:]
        if not words and not ctx.resilient_parsing:
            raise click.UsageError(f"Name a {form.value} to run.", ctx)
        if words:
            ctx.params["workload"] = Workload(form, words[0], tuple(words[1:]), os.getcwd())
        return []

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[OPTIONS]", "(SCRIPT | -m MODULE | -- COMMAND)", "[ARGS...]"]
