"""What an investigation has established so far."""

from dataclasses import dataclass, field

from torchblame.driver.investigate.experiments import Experiments, FailingRun
from torchblame.model.checks.comparison import Tally
from torchblame.model.checks.kernels import KernelError
from torchblame.model.checks.mismatch import Coverage, Mismatch
from torchblame.model.decisions.decision import Decision, Kind, Stage, lasting_id, titled
from torchblame.model.decisions.plan import Plan, Rung
from torchblame.model.decisions.remedies import Remedy, RemedyKind, lasting_place, remedies_in
from torchblame.model.decisions.settings import Setting
from torchblame.model.diagnosis import Replay, RungResult
from torchblame.model.programs.capture import Capture
from torchblame.model.protocol.outcome import Outcome


@dataclass(frozen=True)
class Scope:
    """What the user has asked of the search."""

    stage: Stage | None = None
    kinds: frozenset[Kind] = frozenset()
    """If there are any, only these are searched."""
    extra_settings: tuple[Setting, ...] = ()
    culprit_only: bool = False
    compare: bool = True
    """Whether compiled calls are compared with eager."""
    whole_callable: bool = False
    confirm: bool | None = None
    """Whether a cause that was found in one call is tried in a new start. By default it is, if that is harmless."""
    go_on: bool = False
    """Whether the held job is given the cure, and runs on."""
    one_frame: bool = False
    """Set while the probes trace one held frame, and run nothing."""

    def includes(self, kind: Kind) -> bool:
        return not self.kinds or kind in self.kinds


@dataclass(frozen=True)
class Cause:
    """Decisions that fail together."""

    decisions: tuple[Decision, ...]
    stage: Stage | None
    witness: FailingRun
    """Fails with these on, and with as much else off as can be."""
    controls: tuple[Plan, ...]
    """Each passes, and differs from the witness only in having one of these off, or all of them."""
    conditions: tuple[Decision, ...] = ()
    alike: tuple[str, ...] = ()
    """The ids of other decisions of the same kind and name, which must be off too."""
    elsewhere: tuple[Decision, ...] = ()
    """Those decisions, as far as they have been seen."""
    also_off: tuple[str, ...] = ()
    """The ids of conditions that must be off too."""
    is_foretold: bool = False
    """Whether an error or a wrong kernel pointed at it. Luck would not make probes agree, so few are repeated."""

    @property
    def control(self) -> Plan:
        return self.controls[0]

    @property
    def ids(self) -> tuple[str, ...]:
        """What to switch off to be rid of this cause."""
        return (*(decision.id for decision in self.decisions), *self.alike, *self.also_off)

    @property
    def lasting_ids(self) -> tuple[str, ...]:
        """The same, in the form that survives edits to the user's files."""
        places = {f"{s.file}:{s.line}": lasting_place(s) for decision in self.decisions for s in decision.source}
        remedies = {
            remedy.id: Remedy(remedy.how, remedy.op, places[remedy.place]).id
            for how in RemedyKind
            for remedy in remedies_in(self.ids, how)
            if remedy.place in places
        }
        return tuple(remedies.get(id) or lasting_id(id) for id in self.ids)

    def __str__(self) -> str:
        return " with ".join(titled(decision.kind, decision.name) for decision in self.decisions)


@dataclass
class Notebook:
    """Filled in along the way, so that there is something to say if the investigation is cut short."""

    first: Outcome | None = None
    baseline: Outcome | None = None
    ladder: dict[Rung, RungResult] = field(default_factory=dict)
    stage: Stage | None = None
    untested: set[Stage] = field(default_factory=set)
    """Stages whose rung proved nothing."""
    learned: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    top: FailingRun | None = None
    """The plainest scene that fails, once its causes are proven."""
    causes: list[Cause] = field(default_factory=list)
    curing_settings: list[tuple[str, ...]] = field(default_factory=list)
    lasting_cure: tuple[str, ...] = ()
    """Ids for `switch_off` that were seen to cure the held call."""
    capture: Capture | None = None
    """Of the call that the causes were found in."""
    call_lab: Experiments | None = None
    """If the scenes are of one call, the lab that makes it."""
    mismatches: dict[str, Mismatch] = field(default_factory=dict)
    coverage: Coverage | None = None
    kernels: tuple[KernelError, ...] = ()
    replay: Replay | None = None
    tally: Tally | None = None
    interrupted: bool = False
    """Set by a Ctrl-C or a SIGTERM that came after the proof. The verdict stands, and nothing more may be run."""

    def forget_the_call(self, reason: str) -> None:
        """Starts afresh, since what held for one call need not hold elsewhere. The suspects stay on record."""
        learned = [*self.learned, f"The search on the one call stopped, because {reason}."]
        kept = Notebook(self.first, learned=learned, notes=self.notes, capture=self.capture, kernels=self.kernels)
        vars(self).update(vars(kept))

    def step(self, rung: Rung, outcome: Outcome) -> None:
        if not outcome.void:
            self.ladder.setdefault(rung, RungResult(rung, outcome.passed, str(outcome.failure or "")))
