"""Writes findings down as a diagnosis."""

from collections.abc import Iterator, Sequence

from msgspec import structs

from torchblame.investigate.findings import Cause, Notebook
from torchblame.model.decision import Decision, Kind, Stage
from torchblame.model.diagnosis import Culprit, Diagnosis, Proof, Role, Verdict
from torchblame.model.outcome import Ending, Failure
from torchblame.model.plan import Plan, Rung

_PLACES = {
    Stage.DYNAMO: "in Dynamo",
    Stage.AOT_AUTOGRAD: "in AOTAutograd",
    Stage.DECOMPOSITION: "in a decomposition",
    Stage.FAKE_TENSOR: "from a fake kernel",
    Stage.INDUCTOR: "in Inductor",
    Stage.COMPILED_AUTOGRAD: "in compiled autograd",
    None: "in the custom backend",
}


def fault(causes: Sequence[Cause], cure: Plan) -> Diagnosis:
    first = causes[0]
    if len(causes) > 1:
        summary = f"{len(causes)} separate causes, the first {_PLACES[first.stage]}"
        statement = "each fails with the others of its kind off; the script passes with only these off"
    else:
        summary = f"{_symptom(first.witness.failure)}, {_PLACES[first.stage]}"
        statement = _statement(first)
    culprits = [culprit for number, cause in enumerate(causes, 1) for culprit in _culprits(cause, number)]
    return Diagnosis(
        verdict=Verdict.FAULT,
        summary=summary,
        stage=first.stage,
        culprits=tuple(culprits),
        proof=Proof(first.witness.plan, cure, statement),
    )


def expected_difference(cause: Cause, explanation: str) -> Diagnosis:
    return Diagnosis(
        verdict=Verdict.EXPECTED_DIFFERENCE,
        summary=explanation,
        culprits=tuple(_culprits(cause, 1)),
        proof=Proof(cause.witness.plan, cause.control, _statement(cause)),
        advice=("Loosen the script's check, or make the change above where results must match eager.",),
    )


def fails_without_compile(failure: Failure, summary: str, note: str = "") -> Diagnosis:
    return Diagnosis(
        verdict=Verdict.FAILS_WITHOUT_COMPILE,
        summary=summary,
        failure=failure,
        advice=("Mend the script until it passes uncompiled, and then run torchblame again.",),
        notes=(note.strip(),) if note else (),
    )


def inconclusive(notebook: Notebook, reason: str, advice: Sequence[str]) -> Diagnosis:
    entered = [f"The failure enters {_PLACES[notebook.stage]}."] if notebook.stage else []
    return Diagnosis(
        verdict=Verdict.INCONCLUSIVE,
        summary=reason,
        learned=tuple(dict.fromkeys([*entered, *notebook.learned])),
        advice=tuple(advice),
    )


def completed(diagnosis: Diagnosis, notebook: Notebook, probes: int) -> Diagnosis:
    """Adds what every verdict has."""
    outcomes = [outcome for outcome in (notebook.first, notebook.baseline) if outcome]
    first = notebook.first
    return structs.replace(
        diagnosis,
        probes=probes,
        failure=diagnosis.failure or (first.failure if first else None),
        ladder=tuple(notebook.ladder[rung] for rung in Rung if rung in notebook.ladder),
        cures=tuple(notebook.cures),
        notes=tuple(dict.fromkeys([*diagnosis.notes, *(n for o in outcomes for n in o.notes), *notebook.notes])),
        unavailable=tuple(dict.fromkeys(what for outcome in outcomes for what in outcome.unavailable)),
    )


def _symptom(failure: Failure) -> str:
    if failure.ending is Ending.TIMEOUT:
        return "hang"
    if failure.ending is Ending.SIGNAL:
        return "crash"
    if failure.compiling:
        return "compile error"
    is_check = failure.ending is Ending.STATUS or failure.what == "AssertionError"
    return "failed check" if is_check else "error at run time"


def _statement(cause: Cause) -> str:
    kind = cause.decisions[0].kind
    these = "this" if len(cause.decisions) == 1 else "these"
    if kind in (Kind.SETTING, Kind.CACHE, Kind.BACKEND):
        return f"fails as it is; passes with only {these} changed"
    alike = f" and {len(cause.alike)} like it" if cause.alike else ""
    on = "these ops compiled" if kind is Kind.OP else f"{these} on among its kind"
    return f"fails with only {on}; passes with only {these}{alike} off"


def _culprits(cause: Cause, number: int) -> Iterator[Culprit]:
    def culprit(decision: Decision, role: Role, alike: int = 0) -> Culprit:
        return Culprit(
            kind=decision.kind,
            name=decision.name,
            ops=decision.ops,
            source=decision.source or cause.decisions[0].source,
            id=decision.id,
            role=role,
            fault=number,
            graph=decision.graph,
            direction=decision.direction,
            detail=decision.detail,
            alike=alike,
        )

    first, *rest = cause.decisions
    yield culprit(first, Role.CAUSE, len(cause.alike))
    # The second of several lowerings says less than the pass or the setting that they all depend on.
    conditions = [culprit(decision, Role.CONDITION) for decision in cause.conditions]
    companions = [culprit(decision, Role.CAUSE) for decision in rest]
    yield from (*conditions, *companions) if first.kind is Kind.LOWERING else (*companions, *conditions)
