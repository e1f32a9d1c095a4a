"""`torchblame probe` and `replay --once`: one run under a plan, for a person to watch."""

import subprocess
from pathlib import Path

import click

from torchblame.driver.investigate.job.reruns import baseline_for
from torchblame.driver.run import preflight
from torchblame.driver.run.folder import claimed
from torchblame.driver.run.processes.launcher import Launcher, launching
from torchblame.driver.run.reading import read_processes
from torchblame.driver.session.diagnosing import CAPTURE_IS_CODE
from torchblame.model.checks.options import CheckOptions
from torchblame.model.decisions import plan as plans
from torchblame.model.decisions.plan import Plan, Watch
from torchblame.model.decisions.settings import settings_in
from torchblame.model.programs import capture
from torchblame.model.programs.script import replay_variant
from torchblame.model.protocol.events import Refused
from torchblame.model.workload import Workload


def run_once(
    workload: Workload,
    out: Path,
    plan_file: Path | None,
    off: tuple[str, ...],
    checks: CheckOptions,
    *,
    compare: bool = False,
) -> int:
    plans.check_ids(off)
    plan = (plans.load(plan_file) if plan_file else Plan()).without(off)
    plan = plan.watching(Watch.EAGER) if compare else plan
    preflight.check_workload(workload)
    preflight.torch_version()
    preflight.check_settings(settings_in(off))
    with claimed(out, replacing=()) as folder, launching(workload, folder.scratch, checks, warm=False) as launcher:
        status = _run(launcher, plan, "")
    is_a_hunch = plan_file is None and (off or checks != CheckOptions())
    if is_a_hunch and not (compare or status):
        click.echo("torchblame: no call was compared with eager. To see wrong numbers, give --compare.", err=True)
    return status


def replay_once(workload: Workload, out: Path, plan_file: Path | None, checks: CheckOptions) -> int:
    saved = Path(workload.target).absolute()
    call = capture.load(saved)
    plan = plans.load(plan_file) if plan_file else baseline_for(call.failure)
    preflight.torch_version()
    click.echo(CAPTURE_IS_CODE.format(workload.target), err=True)
    with claimed(out, replacing=()) as folder, launching(workload, folder.scratch, checks, warm=False) as launcher:
        variant = replay_variant(call.program, [str(saved / capture.TENSORS)])
        status = _run(launcher, plan, launcher.add(variant))
    click.echo(f"The replay of {call} {'fails' if status else 'passes'}.")
    return status


def _run(launcher: Launcher, plan: Plan, variant: str) -> int:
    with launcher.prepared(plan, variant) as (spec, environment):
        status = subprocess.run(launcher.workload_of(variant).argv, env=environment, check=False).returncode
        fired = {event.id for process in read_processes(Path(spec.events)) for event in process.each(Refused)}
    for id in plan.off:
        if id not in fired:
            click.echo(f"torchblame: the compiler never came to {id}", err=True)
    return status if status >= 0 else 128 - status
