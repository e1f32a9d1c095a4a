"""What an investigation has seen on its way. A verdict reports it, even if the investigation is cut short."""

from dataclasses import dataclass

from torchblame.model.checks.kernels import KernelError
from torchblame.model.checks.mismatch import Coverage, Mismatch
from torchblame.model.decisions.kinds import Stage
from torchblame.model.decisions.plan import Rung
from torchblame.model.diagnosis import Replay, RungResult
from torchblame.model.protocol.outcome import Outcome


@dataclass(frozen=True)
class Findings:
    first: Outcome | None = None
    """The job's own run."""
    baseline: Outcome | None = None
    """The same with the hooks in place, or its one call made again."""
    replay: Replay | None = None
    """That call, if it failed again."""
    kernels: tuple[KernelError, ...] = ()
    ladder: tuple[RungResult, ...] = ()
    stage: Stage | None = None
    mismatches: tuple[Mismatch, ...] = ()
    coverage: Coverage | None = None
    learned: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    dead_end: Exception | None = None
    """Why the last search on one call was given up."""
    interrupted: bool = False
    """Whether a Ctrl-C or a SIGTERM came after the proof. The verdict stands, and nothing more may be run."""

    def __add__(self, later: "Findings") -> "Findings":
        """Returns both. The later wins, except that the stage and the ladder remain those of the first fault."""
        rungs = {step.rung: step for step in (*later.ladder, *self.ladder)}
        return Findings(
            later.first or self.first,
            later.baseline or self.baseline,
            later.replay or self.replay,
            later.kernels or self.kernels,
            tuple(rungs[rung] for rung in Rung if rung in rungs),
            self.stage or later.stage,
            tuple({each.site: each for each in (*self.mismatches, *later.mismatches)}.values()),
            later.coverage or self.coverage,
            tuple(dict.fromkeys([*self.learned, *later.learned])),
            tuple(dict.fromkeys([*self.notes, *later.notes])),
            later.dead_end or self.dead_end,
            self.interrupted or later.interrupted,
        )

    def without_the_call(self, dead_end: Exception) -> "Findings":
        """Returns what still holds when the search on one call is given up. The suspects stay on record."""
        learned = (*self.learned, f"The search on the one call stopped, because {dead_end}.")
        return Findings(self.first, kernels=self.kernels, learned=learned, notes=self.notes, dead_end=dead_end)
