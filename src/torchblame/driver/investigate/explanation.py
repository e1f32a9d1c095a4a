"""What the questions conclude about a fault."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from torchblame.driver.investigate.experiments import Experiments
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.model.checks.comparison import Tally
from torchblame.model.decisions.decision import Decision, lasting_id, namesakes_id, titled
from torchblame.model.decisions.kinds import Kind, Stage, Trait
from torchblame.model.decisions.plan import Plan
from torchblame.model.decisions.remedies import Remedy, RemedyKind, lasting_place, remedies_in
from torchblame.model.diagnosis import Diagnosis, Replay
from torchblame.model.programs.capture import Capture
from torchblame.model.source import distinct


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
    gives_way_to: Kind | None = None
    """A kind whose switch this one's also throws, and which would therefore be the better explanation."""
    proof: str = ""
    """Words for what the witness and the controls show, if those of its kind do not fit."""
    symptoms: tuple[Decision, ...] = ()
    """Later decisions in which it was seen to show."""
    raised_in: Decision | None = None
    """The decision in which the compiler raised, if its own switch is no cure."""

    @property
    def blamed(self) -> Decision | None:
        """What the error shows to be at fault, if `decisions` are only the way round it."""
        failure, first = self.witness.failure, self.decisions[0]
        if failure.limit is None or first.kind is Kind.LIMIT:
            return self.raised_in
        lines = [*failure.traced_source, *(() if failure.compiling else failure.source), *first.source, *failure.source]
        ops = () if first.kind.has(Trait.WHOLE_GRAPH | Trait.CONFIGURES) else first.ops
        return failure.limit.decision(ops=ops, source=distinct(lines), graph=first.graph)

    @property
    def kind(self) -> Kind:
        return self.decisions[0].kind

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

    @property
    def namesakes(self) -> list[str]:
        """The ids that switch off every decision like these, in whichever graph."""
        return [namesakes_id(decision) for decision in self.decisions if decision.kind.has(Trait.NAMESAKES)]

    def with_alike(self, ids: Iterable[str]) -> "Cause":
        return replace(self, alike=tuple(dict.fromkeys([*self.alike, *ids])))

    def with_namesakes(self) -> "Cause":
        return self.with_alike(self.namesakes)

    def needing(self, conditions: Iterable[Decision]) -> "Cause":
        return replace(self, conditions=(*self.conditions, *conditions))

    def __str__(self) -> str:
        named = (self.blamed,) if self.blamed else self.decisions
        return " with ".join(titled(decision.kind, decision.name) for decision in named)


def cured(run: FailingRun, causes: Iterable[Cause]) -> Plan:
    """Returns the run's plan with these causes off."""
    return run.plan.without(id for cause in causes for id in cause.ids)


@dataclass(frozen=True)
class Explanation:
    """A failing run and its proven causes."""

    run: FailingRun
    causes: tuple[Cause, ...]
    curing_settings: tuple[tuple[str, ...], ...] = ()
    """The ids of settings that cure the run too, when flipped together."""
    replay: Replay | None = None
    """If the run is of one call: which, and what has since been shown in the job."""
    on_the_call: Experiments | None = None
    """If it is, the experiments that make that call."""
    capture: Capture | None = None
    lasting_cure: tuple[str, ...] = ()
    """Ids for `switch_off` that were seen to cure the held call."""
    passing: Plan | None = None
    """The plan of a start of the job that confirmed the cure."""
    tally: Tally | None = None
    """How the job's calls compared with eager, if it went on to its end."""

    @property
    def ids(self) -> tuple[str, ...]:
        return tuple(id for cause in self.causes for id in cause.ids)

    @property
    def cure(self) -> Plan:
        return cured(self.run, self.causes)

    def with_each(self, amend: Callable[[Cause], Cause]) -> "Explanation":
        return replace(self, causes=tuple(map(amend, self.causes)))


Conclusion = Explanation | Diagnosis
"""A diagnosis, if there is no decision to follow up."""
