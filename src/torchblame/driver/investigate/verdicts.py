"""Writes findings down as a diagnosis."""

from collections.abc import Iterator, Sequence

from msgspec import structs

from torchblame.driver.investigate.experiments import Experiments, InconclusiveError
from torchblame.driver.investigate.explanation import Cause, Conclusion, Explanation
from torchblame.driver.investigate.findings import Findings
from torchblame.model.checks.comparison import NotCompared, Omission, Tally
from torchblame.model.decisions.decision import Decision, namesakes_id
from torchblame.model.decisions.kinds import Kind, Stage, Trait
from torchblame.model.decisions.plan import Plan
from torchblame.model.decisions.settings import settings_in, statements
from torchblame.model.diagnosis import Culprit, Cure, Diagnosis, Place, Proof, Role, Verdict
from torchblame.model.failure import Ending, Failure
from torchblame.model.front_ends import FrontEnd
from torchblame.model.protocol.outcome import Outcome

_MOST_OMISSIONS = 3
_PLACES = {
    Stage.DYNAMO: "in Dynamo",
    Stage.AOT_AUTOGRAD: "in AOTAutograd",
    Stage.DECOMPOSITION: "in a decomposition",
    Stage.FAKE_TENSOR: "from a fake kernel",
    Stage.INDUCTOR: "in Inductor",
    Stage.COMPILED_AUTOGRAD: "in compiled autograd",
    Stage.EXPORT: "in export",
    None: "in the custom backend",
}


def fault(causes: Sequence[Cause], cure: Plan) -> Diagnosis:
    first = causes[0]
    summary = f"{_symptom(first.witness.failure)}, {_PLACES[first.stage]}"
    statement = _statement(first)
    if len(causes) > 1:
        statement = "fails with any one of these left on; passes when only these are switched off"
        if _look_like_one_bug(causes):
            summary += f", from any of {len(causes)} decisions on one line"
        elif _may_be_one_bug(causes):
            summary += f", from any of {len(causes)} decisions for which no shared cause was found"
        else:
            summary = f"{len(causes)} separate causes, the first {_PLACES[first.stage]}"
    culprits = [culprit for number, cause in enumerate(causes, 1) for culprit in _culprits(cause, number)]
    if all((cause.blamed or cause).kind is Kind.LIMIT for cause in causes):
        summary = f"{_symptom(first.witness.failure)}, from a limit of torch.compile's design; not a bug to report"
    return Diagnosis(
        verdict=Verdict.FAULT,
        summary=summary,
        stage=first.stage,
        culprits=tuple(culprits),
        proof=Proof(first.witness.plan, cure, statement),
    )


def require_checked(tally: Tally) -> None:
    """Raises if a check broke down, or if some function's results or gradients were never compared."""
    if not (grave := [omission for omission in tally.omissions if omission.forbids_healthy]):
        return
    grave.sort(key=lambda omission: omission.reason is not NotCompared.FAILED)
    advice = ["Add a check that fails on a wrong result, such as torch.testing.assert_close against eager."]
    if tally.error:
        advice.insert(0, "If that error is for lack of memory, run it with a smaller batch.")
    error = f"; the first error was {tally.error}" if tally.error else ""
    raise InconclusiveError(f"the script passes, but {_listed(grave)}{error}", *advice)


def _listed(omissions: Sequence[Omission]) -> str:
    more = len(omissions) - _MOST_OMISSIONS
    rest = f"; and {more} more such {'gap' if more == 1 else 'gaps'}" if more > 0 else ""
    return "; ".join(map(str, omissions[:_MOST_OMISSIONS])) + rest


def _untraced(tally: Tally) -> list[str]:
    """Returns a clause for each function whose original could not be run when it was due, or not in full."""
    gaps = [
        f"Dynamo's tracing of {each.function} was {'not always' if each.compared else 'never'} checked "
        f"(it {each.reason})"
        for each in tally.originals
        if each.hindered
    ]
    if tally.backward_compared:
        unseen = (each for each in tally.originals if each.skips_gradients and not each.with_gradients)
        gaps += [f"Dynamo's tracing of {each.function} was checked without its gradients" for each in unseen]
    gaps = list(dict.fromkeys(gaps))
    more = len(gaps) - _MOST_OMISSIONS
    return [*gaps[:_MOST_OMISSIONS], f"nor that of {more} more"] if more > 0 else gaps


def _on_tracing(tally: Tally) -> str:
    compared = sum(len(each.compared) for each in tally.originals)
    calls = sum(each.calls for each in tally.originals)
    checked = f"checked in {compared:,} of {calls:,} calls, against the original Python run on copies"
    rest = " --whole-callable compares every call, if the function is safe to call twice."
    return f"Dynamo's own tracing was {checked if compared else 'not checked'}.{'' if 0 < compared == calls else rest}"


def _unchecked(tally: Tally, untraced: list[str]) -> str:
    """Returns the end of a summary that names all that was not checked."""
    gaps = [_listed(tally.omissions)] if tally.omissions else []
    if left_out := dict(tally.skipped).get(NotCompared.NOT_SELECTED):
        total = tally.compared + sum(count for _, count in tally.skipped)
        gaps.append(f"--check-first or --check-every left out {left_out:,} of {total:,} calls")
    gaps += untraced
    return f"; but {'; '.join(gaps)}" if gaps else ""


def healthy(tally: Tally, *, whole_callable: bool) -> Diagnosis:
    summary = "the script passes, and the calls that were compared agree with eager up to rounding and randomness"
    return Diagnosis(
        verdict=Verdict.HEALTHY,
        summary=summary + _unchecked(tally, [] if whole_callable else _untraced(tally)),
        notes=() if whole_callable else (_on_tracing(tally),),
    )


def expected_difference(cause: Cause, explanation: str, *, compared: bool) -> Diagnosis:
    return Diagnosis(
        verdict=Verdict.EXPECTED_DIFFERENCE,
        summary=explanation + ("" if compared else "; but no call was compared with eager"),
        culprits=tuple(_culprits(cause, 1)),
        proof=Proof(cause.witness.plan, cause.control, _statement(cause)),
        advice=("Loosen the script's check, or make the change above where results must match eager.",),
        notes=() if compared else ("No call was held against float64, so the change may be masking a fault.",),
    )


def too_strict(noisy: Plan, exact: Plan) -> Diagnosis:
    statement = (
        "no call differs from eager by more than rounding; eager results with that much noise fail the check too"
    )
    return Diagnosis(
        verdict=Verdict.EXPECTED_DIFFERENCE,
        summary="the script's check is stricter than rounding allows",
        proof=Proof(noisy, exact, statement),
        advice=("Loosen the script's check. If it still fails then, run torchblame again.",),
    )


def lying_fakes(proven: Cause | None, custom: Sequence[Decision]) -> Diagnosis:
    """Returns the verdict of `crossref`. `custom` are the user's ops that lie, but were not shown to do harm."""
    detail = "not shown to make this script fail, but the compiler relies on what it declares"
    others = [
        _culprit(structs.replace(decision, detail=detail), Role.CAUSE, number)
        for number, decision in enumerate(custom, 2 if proven else 1)
    ]
    if proven:
        diagnosis = fault([proven], proven.control)
        return structs.replace(diagnosis, culprits=(*diagnosis.culprits, *others))
    if all(decision.kind is Kind.TRITON_KERNEL for decision in custom):
        summary = "a Triton kernel writes to what the compiler takes for read-only"
        return Diagnosis(verdict=Verdict.FAULT, summary=summary, stage=Stage.AOT_AUTOGRAD, culprits=tuple(others))
    summary = "a custom op does not do what it declares"
    return Diagnosis(verdict=Verdict.FAULT, summary=summary, stage=Stage.FAKE_TENSOR, culprits=tuple(others))


def honest_fakes(leads: int) -> Diagnosis:
    summary = "every op that was checked does what its fake kernel promises"
    if leads:
        summary = "the script passes, and the only mismatches are in torch's own ops"
    return Diagnosis(verdict=Verdict.HEALTHY, summary=summary)


def fails_without_compile(failure: Failure, summary: str) -> Diagnosis:
    return Diagnosis(
        verdict=Verdict.FAILS_WITHOUT_COMPILE,
        summary=summary,
        failure=failure,
        advice=("Mend the script until it passes uncompiled, and then run torchblame again.",),
    )


def entry_sentence(stage: Stage | None) -> str:
    return f"The failure enters {_PLACES[stage]}."


def inconclusive(findings: Findings, reason: str, advice: Sequence[str]) -> Diagnosis:
    entered = [entry_sentence(findings.stage)] if findings.stage else []
    return Diagnosis(
        verdict=Verdict.INCONCLUSIVE,
        summary=reason,
        learned=(*entered, *findings.learned),
        advice=tuple(advice) or ("Look this reason up in the manual's troubleshooting page.",),
    )


def completed(conclusion: Conclusion, experiments: Experiments) -> Diagnosis:
    """Returns the conclusion as a diagnosis, with the findings that every verdict reports."""
    findings = experiments.findings
    if isinstance(conclusion, Explanation):
        diagnosis = structs.replace(
            fault(conclusion.causes, conclusion.passing or conclusion.cure),
            cures=tuple(Cure(statements(ids)) for ids in conclusion.curing_settings),
            tally=conclusion.tally,
            replay=conclusion.replay,
        )
    else:
        diagnosis = structs.replace(conclusion, replay=findings.replay)
    outcomes = [outcome for outcome in (findings.first, findings.baseline) if outcome]
    # A lie is a property of the op, so one that is guilty at one call site is no mere lead at the next.
    liars = {culprit.name for culprit in diagnosis.culprits if culprit.kind in (Kind.FAKE_KERNEL, Kind.TRITON_KERNEL)}
    return structs.replace(
        diagnosis,
        probes=experiments.prober.count,
        settings_tried={str(*settings_in((id,))): cures for id, cures in experiments.settings_tried.items()},
        failure=diagnosis.failure or next((outcome.failure for outcome in outcomes), None),
        front_end=_front_end(outcomes, diagnosis.stage),
        ladder=findings.ladder,
        mismatches=tuple(lie for lie in findings.mismatches if lie.op in liars),
        leads=tuple(lie for lie in findings.mismatches if lie.op not in liars),
        coverage=findings.coverage,
        tally=diagnosis.tally or (findings.first.tally if findings.first else None),
        kernels=findings.kernels,
        notes=tuple(dict.fromkeys([*diagnosis.notes, *(n for o in outcomes for n in o.notes), *findings.notes])),
        unavailable=tuple(dict.fromkeys(what for outcome in outcomes for what in outcome.unavailable)),
    )


def _front_end(outcomes: Sequence[Outcome], stage: Stage | None) -> FrontEnd:
    last = next((each.front_ends[-1] for each in outcomes if each.front_ends), FrontEnd.COMPILE)
    is_compiled_afterwards = last is FrontEnd.EXPORT and stage not in (None, Stage.EXPORT)
    return FrontEnd.COMPILE if is_compiled_afterwards else last


def _look_like_one_bug(causes: Sequence[Cause]) -> bool:
    """Whether they share a failure, a line, and a stage or an op, as when several passes each drop the same view."""
    first, decisions = causes[0], [cause.decisions[0] for cause in causes]
    is_one_op = len({each.name.rpartition(".")[0] or each.id for each in decisions}) == 1
    alike = all(c.witness.failure.same_as(first.witness.failure) for c in causes)
    alike = alike and (is_one_op or all(c.stage is first.stage for c in causes))
    # Only the innermost file counts: in a library's model, every decision also has the line that calls the model.
    lines = [{(s.file, s.line) for s in each.source if s.file == each.source[0].file} for each in decisions]
    return alike and bool(set.intersection(*lines))


def _may_be_one_bug(causes: Sequence[Cause]) -> bool:
    """Whether they fail alike, and are of one kind or all in Dynamo, which meets a fault again in each callee."""
    first = causes[0]
    is_one_kind = all(c.kind is first.kind or c.stage is first.stage is Stage.DYNAMO for c in causes)
    return is_one_kind and all(c.witness.failure.same_as(first.witness.failure) for c in causes)


def _symptom(failure: Failure) -> str:
    if failure.ending is Ending.WRONG:
        return failure.what
    if failure.ending is Ending.TIMEOUT:
        return "hang"
    if failure.ending is Ending.SIGNAL:
        return "crash"
    if failure.compiling:
        return "compile error"
    is_check = failure.ending in (Ending.STATUS, Ending.JUDGED) or failure.what == "AssertionError"
    return "failed check" if is_check and failure.could_be_a_check else "error at run time"


def _statement(cause: Cause) -> str:
    alike = f" and {len(cause.alike)} like it" if cause.alike else ""
    alike = " and all like it" if namesakes_id(cause.decisions[0]) in cause.alike else alike
    if cause.blamed:
        way = cause.decisions[0]
        switch = f"{way.kind.row.phrase.format(way.name)}{alike}"
        how = "changed" if way.kind.has(Trait.CONFIGURES) else "switched off"
        return f"fails with an error that comes from this; passes with one thing {how}: {switch}"
    these = "this" if len(cause.decisions) == 1 else "these"
    are, kind = "is" if these == "this" and not alike else "are", cause.kind.row.noun or cause.kind.value
    return cause.proof or cause.kind.row.proof.format(these=these, alike=alike, are=are, kind=kind.replace("_", " "))


def _culprits(cause: Cause, number: int) -> Iterator[Culprit]:
    first, *rest = cause.decisions
    if blamed := cause.blamed:
        yield _culprit(blamed, Role.CAUSE, number)
        # An op or a graph that is left to eager is only a way round, and the proof names it.
        needs = [each for each in cause.decisions if each.kind not in (Kind.OP, Kind.GRAPH)] + [*cause.conditions]
        yield from (_culprit(structs.replace(each, source=blamed.source), Role.CONDITION, number) for each in needs)
        return
    everywhere = namesakes_id(first) in cause.alike
    own = Place(first.graph, first.direction, first.source)
    places = dict.fromkeys(Place(each.graph, each.direction, each.source) for each in cause.elsewhere)
    yield structs.replace(
        _culprit(first, Role.CAUSE, number),
        alike=len(cause.alike) - everywhere,
        everywhere=everywhere,
        elsewhere=tuple(place for place in places if place != own),
    )
    # The second of several lowerings says less than the pass or the setting that they all depend on.
    conditions = [_culprit(decision, Role.CONDITION, number) for decision in cause.conditions]
    companions = [_culprit(decision, Role.CAUSE, number) for decision in rest]
    for culprit in (*conditions, *companions) if cause.kind.has(Trait.COMPUTES_OPS) else (*companions, *conditions):
        yield structs.replace(culprit, source=culprit.source or first.source)
    yield from (_culprit(decision, Role.SYMPTOM, number) for decision in cause.symptoms)


def _culprit(decision: Decision, role: Role, number: int) -> Culprit:
    return Culprit(
        kind=decision.kind,
        name=decision.name,
        ops=decision.ops,
        source=decision.source,
        id=decision.id,
        role=role,
        fault=number,
        graph=decision.graph,
        direction=decision.direction,
        detail=decision.detail,
        advice=decision.advice,
    )
