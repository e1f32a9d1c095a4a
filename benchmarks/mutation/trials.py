"""Puts one mutant to torchblame, and records the answer."""

import tempfile
import time
from pathlib import Path

import torch
from msgspec import Struct, structs

from torchblame import Investigator, Verdict
from torchblame.model.checks.comparison import Checking
from torchblame.target.compare import EagerChecker

from . import oracle, programs
from .mutants import Mutant, Mutants
from .processes import CrashError, cache_graphs, isolated


class Trial(Struct, frozen=True, omit_defaults=True):
    id: str
    program: str
    dtype: str
    fault: str = ""
    site: str = ""
    kind: str = ""
    crash: str = ""
    size: float = 0.0
    """The largest change, in units of eager's own error, and at most 1e30."""
    changed: tuple[str, ...] = ()
    """The results that changed by more than the threshold."""
    verdict: str = ""
    culprits: tuple[str, ...] = ()
    is_right: bool = False
    said: str = ""
    probes: int = 0
    seconds: float = 0.0

    @property
    def direction(self) -> str:
        return "backward" if all(name.startswith("gradient") for name in self.changed) else "forward"

    @property
    def is_caught(self) -> bool:
        return self.verdict == Verdict.FAULT.value


def try_out(mutants: Mutants, id: str, *, search: bool, out: Path | None = None) -> Trial:
    """With `out`, it tells all that it finds, and leaves the diagnosis there."""
    started, mutant = time.monotonic(), mutants[id]
    trial = Trial(id, mutant.program, mutant.dtype)
    if fault := mutant.fault:
        effect = mutants.effect(mutant)
        if out:
            print(
                fault, *(f"  {name}: {size:.3g} times eager's error" for name, size in effect.sizes.items()), sep="\n"
            )
        trial = structs.replace(
            trial,
            fault=str(fault),
            site=fault.site,
            kind=fault.change.kind,
            crash=effect.crash,
            size=min(max(effect.sizes.values(), default=0.0), 1e30),
            changed=tuple(name for name, size in effect.sizes.items() if size > oracle.THRESHOLD),
        )
    if trial.changed or not fault or out:
        try:
            if search:
                trial = isolated(lambda: _diagnosed(trial, mutant, out), quiet=not out)
            else:
                trial = isolated(lambda: _compared(trial, mutant, mutants.graphs(mutant)), quiet=not out)
        except CrashError as crash:
            trial = structs.replace(trial, verdict="error", said=str(crash))
    return structs.replace(trial, seconds=round(time.monotonic() - started, 1))


def _diagnosed(trial: Trial, mutant: Mutant, out: Path | None) -> Trial:
    def job() -> None:
        programs.run(mutant.program, mutant.dtype, backend="inductor")

    mutant.inject()
    with tempfile.TemporaryDirectory() as folder:
        diagnosis = Investigator(out=out or folder, jobs=1, confirm=False).bisect(job)
    if out:
        print(diagnosis)
    # A name may go on to say what is unusual about the op's inputs.
    named = [(culprit.kind.value, culprit.name.partition(" (")[0]) for culprit in diagnosis.culprits]
    truth = [(mutant.fault.site, mutant.fault.name)] if mutant.fault else None
    return structs.replace(
        trial,
        verdict=diagnosis.verdict.value,
        culprits=tuple(map(" ".join, named)),
        is_right=diagnosis.verdict is Verdict.FAULT and named[:1] == truth,
        said=f"{diagnosis.summary}; {diagnosis.failure or (diagnosis.tally and diagnosis.tally.worst_rounding)}",
        probes=diagnosis.probes,
    )


def _compared(trial: Trial, mutant: Mutant, graphs: Path) -> Trial:
    mutant.inject()
    cache_graphs(graphs)
    checker = EagerChecker(Checking(), lambda difference: None)
    backend = checker.backend(torch._dynamo.lookup_backend("inductor"), mutant.program)
    programs.run(mutant.program, mutant.dtype, backend=backend)
    tally = checker.tally
    if tally.fault:
        verdict = Verdict.FAULT
    else:
        verdict = Verdict.INCONCLUSIVE if tally.undecided or tally.obstacles or not tally.compared else Verdict.HEALTHY
    said = tally.fault or tally.first_undecided or tally.worst_rounding or tally
    return structs.replace(trial, verdict=verdict.value, said=str(said))
