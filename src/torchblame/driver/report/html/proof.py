"""The probes of an investigation, in words."""

from collections.abc import Sequence
from dataclasses import dataclass

from torchblame.driver.report.text import LONGEST_FAILURE, RUNGS
from torchblame.model.decisions.decision import Decision
from torchblame.model.decisions.plan import Caches, Plan, Rung, Watch
from torchblame.model.decisions.remedies import RemedyKind, remedies_in
from torchblame.model.decisions.settings import settings_in
from torchblame.model.diagnosis import Diagnosis
from torchblame.model.failure import Failure
from torchblame.model.protocol.outcome import Outcome
from torchblame.model.protocol.probing import Request

MOST_NAMED = 2
_WATCHES = {Watch.EAGER: "against eager", Watch.STRICT: "against float64", Watch.FAKES: "checking fake kernels"}
_REMEDIES = {
    RemedyKind.CONFORM: "its result is copied into the promised layout",
    RemedyKind.SPLIT: "it runs eagerly",
    RemedyKind.BREAK: "the graph breaks there",
}
RecordedProbe = tuple[Request, Outcome]


@dataclass(frozen=True)
class ProbeRow:
    plan: str
    result: str
    """`passes`, `fails`, `other` or `void`."""
    detail: str
    seconds: float
    proves: bool
    """Whether its plan is one of the two in the proof."""


def of_the_search(probes: Sequence[RecordedProbe]) -> list[RecordedProbe]:
    """Returns the probes of the script, its held call and its replays, without trials of workarounds and repros."""
    # Only the search ever stops a variant at one of the compiler's stages.
    stages = (Rung.DYNAMO, Rung.AOT_AUTOGRAD, Rung.DECOMPOSITION)
    searched = {"", *(request.variant for request, _ in probes if request.plan.rung in stages)}
    return [(request, outcome) for request, outcome in probes if request.variant in searched or request.is_in_held_job]


def decisions_in(probes: Sequence[RecordedProbe]) -> dict[str, Decision]:
    return {decision.id: decision for _, outcome in probes for decision in outcome.decisions}


def probe_rows(probes: Sequence[RecordedProbe], diagnosis: Diagnosis) -> list[ProbeRow]:
    known = decisions_in(probes)
    proof = (diagnosis.proof.failing, diagnosis.proof.passing) if diagnosis.proof else ()
    # A replay may show the failure in another way than the script did, and so may each rung of the ladder.
    failures = [diagnosis.failure, *(outcome.failure for request, outcome in probes if request.plan in proof[:1])]
    of_rungs = {step.failure for step in diagnosis.ladder}
    failures += [outcome.failure for _, outcome in probes if str(outcome.failure) in of_rungs]
    return [
        ProbeRow(
            _described(request, known),
            _result(outcome, [failure for failure in failures if failure]),
            str(outcome.void or outcome.failure or "")[:LONGEST_FAILURE],
            outcome.seconds,
            request.plan in proof,
        )
        for request, outcome in probes
    ]


def _result(outcome: Outcome, chased: Sequence[Failure]) -> str:
    if outcome.failure is None:
        return "void" if outcome.void else "passes"
    return "fails" if not chased or any(map(outcome.failure.same_as, chased)) else "other"


def _described(request: Request, known: dict[str, Decision]) -> str:
    remarks = ["held call" if request.is_in_held_job else "replay"] if request.variant else []
    remarks += [_WATCHES.get(watch, f"watching {_words(watch.value)}") for watch in request.plan.watch]
    remarks += ["again"] if request.attempt else []
    remarks += ["in place" if request.is_in_held_job else "fresh process"] if request.fresh else []
    return plan_words(request.plan, known) + (f" ({', '.join(remarks)})" if remarks else "")


def plan_words(plan: Plan, known: dict[str, Decision]) -> str:
    def named(ids: Sequence[str]) -> str:
        if len(ids) > MOST_NAMED:
            return f"{len(ids)} decisions"
        return " and ".join(known[id].name if id in known else _id_words(id) for id in ids)

    clauses = [] if plan.rung is Rung.FULL else [("up to " if plan.rung is not Rung.NONE else "") + RUNGS[plan.rung]]
    if plan.closed:
        exceptions = f", except {named(plan.on)}" if plan.on else ""
        kinds = [_words(kind.value) for kind in plan.closed]
        clauses.append(f"every {' and '.join(filter(None, [', '.join(kinds[:-1]), kinds[-1]]))} off{exceptions}")
    if plan.off:
        clauses.append(f"{named(plan.off)} off")
    if plan.jitter:
        clauses.append(f"with noise of {plan.jitter:.0e} added")
    caches = {Caches.USER: ["with your caches"], Caches.EMPTY: ["with empty caches"]}.get(plan.caches, [])
    return "; ".join([*(clauses or [RUNGS[Rung.FULL]]), *caches])


def _id_words(id: str) -> str:
    """Returns words for a switch that no probe met as a decision: a setting, a remedy, or all of one name."""
    if settings := settings_in((id,)):
        return f"the setting {settings[0].name}"
    if remedies := [remedy for how in RemedyKind for remedy in remedies_in((id,), how)]:
        return f"trust in the fake kernel of {remedies[0].op} ({_REMEDIES[remedies[0].how]})"
    kind, _, rest = id.partition(":")
    return f"{_words(kind)} {rest.rpartition('/')[2]}"


def _words(name: str) -> str:
    return name.replace("_", " ")
