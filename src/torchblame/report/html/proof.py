"""The probes of an investigation, in words."""

from collections.abc import Sequence
from dataclasses import dataclass

from torchblame.model.decision import Decision
from torchblame.model.diagnosis import Diagnosis
from torchblame.model.outcome import Outcome
from torchblame.model.plan import Caches, Plan, Rung
from torchblame.model.probing import Request
from torchblame.report.text import LONGEST_FAILURE, RUNGS

MOST_NAMED = 2
Probe = tuple[Request, Outcome]


@dataclass(frozen=True)
class ProbeRow:
    plan: str
    result: str
    """`passes`, `fails`, `other` or `void`."""
    detail: str
    seconds: float
    proves: bool
    """Whether its plan is one of the two in the proof."""


def probe_rows(probes: Sequence[Probe], diagnosis: Diagnosis) -> list[ProbeRow]:
    known = {decision.id: decision for _, outcome in probes for decision in outcome.decisions}
    proof = (diagnosis.proof.failing, diagnosis.proof.passing) if diagnosis.proof else ()
    return [
        ProbeRow(
            _described(request, known),
            _result(outcome, diagnosis),
            str(outcome.void or outcome.failure or "")[:LONGEST_FAILURE],
            outcome.seconds,
            request.plan in proof,
        )
        for request, outcome in probes
    ]


def _result(outcome: Outcome, diagnosis: Diagnosis) -> str:
    if outcome.failure is None:
        return "void" if outcome.void else "passes"
    return "fails" if diagnosis.failure is None or outcome.failure.same_as(diagnosis.failure) else "other"


def _described(request: Request, known: dict[str, Decision]) -> str:
    remarks = [f"watching {_words(watch.value)}" for watch in request.plan.watch]
    remarks += ["again"] if request.attempt else []
    remarks += ["fresh process"] if request.fresh else []
    return plan_words(request.plan, known) + (f" ({', '.join(remarks)})" if remarks else "")


def plan_words(plan: Plan, known: dict[str, Decision]) -> str:
    def named(ids: Sequence[str]) -> str:
        if len(ids) > MOST_NAMED:
            return f"{len(ids)} decisions"
        return " and ".join(known[id].name if id in known else id for id in ids)

    clauses = [] if plan.rung is Rung.FULL else [("up to " if plan.rung is not Rung.NONE else "") + RUNGS[plan.rung]]
    if plan.closed:
        exceptions = f", except {named(plan.on)}" if plan.on else ""
        clauses.append(f"every {', '.join(_words(kind.value) for kind in plan.closed)} off{exceptions}")
    if plan.off:
        clauses.append(f"{named(plan.off)} off")
    caches = {Caches.USER: ["with your caches"], Caches.EMPTY: ["with empty caches"]}.get(plan.caches, [])
    return "; ".join([*(clauses or [RUNGS[Rung.FULL]]), *caches])


def _words(name: str) -> str:
    return name.replace("_", " ")
