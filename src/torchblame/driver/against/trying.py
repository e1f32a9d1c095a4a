"""Chooses what to run in the other environments, and runs it in each."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from torchblame.driver.against.environments import Environment
from torchblame.driver.against.fates import fate_in
from torchblame.driver.against.visits import how_it_fares
from torchblame.driver.investigate.experiments import Experiments
from torchblame.driver.investigate.explanation import Explanation
from torchblame.driver.repro.call import whole_call
from torchblame.driver.repro.reduce import Reduced
from torchblame.driver.run.processes.launcher import Launcher
from torchblame.model.against import Against, Fares
from torchblame.model.failure import Failure
from torchblame.model.protocol.probing import Variant

_USERS_CODE = "it imports your own modules, and what they write there could not be put back. --allow-writes runs it"


@dataclass(frozen=True)
class Others:
    environments: Sequence[Environment]
    launcher: Launcher
    limit: float
    allow_writes: bool


def tried_in(
    others: Others, experiments: Experiments, found: Explanation | None, reduced: Reduced | None
) -> Iterator[Against]:
    """Yields the result for each environment as soon as it is known. The job itself is never run there."""
    launcher, chosen = others.launcher, _subject(others, experiments, found, reduced)
    for there in others.environments:
        if isinstance(chosen, str):
            yield Against(there.python, there.torch, "the fault", Fares.UNKNOWN, chosen)
            continue
        assert found is not None
        subject, variant, failure = chosen
        experiments.progress.question(f"Does {subject} fail with torch {there.torch}?")
        fares, detail = how_it_fares(
            launcher, there.python, _path(launcher, variant), failure, _limit(others, experiments)
        )
        fate, diff = None, ""
        if there.has_torchblame and fares is not Fares.UNKNOWN:
            experiments.progress.question("What became of the guilty decision there?")
            fate, diff = fate_in(there, launcher, variant, found.causes[0].decisions, _limit(others, experiments))
        yield Against(there.python, there.torch, subject, fares, detail, fate, diff)


def _subject(
    others: Others, experiments: Experiments, found: Explanation | None, reduced: Reduced | None
) -> tuple[str, Variant, Failure] | str:
    """Returns what to run, and how that fails here. Or else why there is nothing."""
    if found and reduced:
        subject, variant, failure = "the repro", reduced.variant, reduced.failure
    elif found and found.capture:
        subject, variant, failure = "the captured call", whole_call(experiments, found), None
    else:
        return "there is no repro and no captured call to run"
    if variant.imports_users_code and not others.allow_writes:
        return _USERS_CODE
    if failure is None:
        experiments.progress.question(f"Does {subject} fail here, with nothing but torch?")
        failure, script = found.run.failure, _path(others.launcher, variant)
        if (
            how_it_fares(others.launcher, sys.executable, script, failure, _limit(others, experiments))[0]
            is not Fares.FAILS
        ):
            return f"even here, a plain comparison of {subject} with eager does not show it"
    return subject, variant, failure


def _path(launcher: Launcher, variant: Variant) -> Path:
    return Path(launcher.workload_of(launcher.add(variant)).target)


def _limit(others: Others, experiments: Experiments) -> float:
    return max(0.0, min(others.limit, experiments.prober.seconds_left))
