"""`torchblame probe`: one run under a plan, for a person to watch."""

import subprocess
from pathlib import Path

import click

from torchblame.model import plan as plans
from torchblame.model.events import Refused
from torchblame.model.settings import settings_in
from torchblame.model.workload import Workload
from torchblame.probes import preflight
from torchblame.probes.folder import claimed
from torchblame.probes.launcher import launching
from torchblame.probes.reading import read_events


def run_by_hand(workload: Workload, out: Path, plan_file: Path | None, off: tuple[str, ...]) -> int:
    plans.check_ids(off)
    plan = (plans.load(plan_file) if plan_file else plans.Plan()).without(off)
    preflight.check_workload(workload)
    preflight.torch_version()
    preflight.check_settings(settings_in(off))
    with (
        claimed(out) as folder,
        launching(workload, folder.scratch, warm=False) as launcher,
        launcher.prepared(plan) as (order, environment),
    ):
        status = subprocess.run(workload.argv, env=environment, check=False).returncode
        fired = {event.id for event in read_events(Path(order.events)) if isinstance(event, Refused)}
    for id in plan.off:
        if id not in fired:
            click.echo(f"torchblame: the compiler never came to {id}", err=True)
    return status if status >= 0 else 128 - status
