"""Does a fake kernel lie, and is that why the script fails?

A mismatch is only a lead until a probe ties it to the failure: torch has some that no program minds.
"""

from collections.abc import Sequence

from msgspec import structs

from torchblame.driver.investigate.experiments import Experiments
from torchblame.driver.investigate.explanation import Cause
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.driver.investigate.findings import Findings
from torchblame.driver.search.answer import Answer
from torchblame.driver.search.minimise import smallest_cure
from torchblame.model.checks.mismatch import Aspect, Coverage, Mismatch
from torchblame.model.decisions.decision import Decision
from torchblame.model.decisions.kinds import Kind, Stage
from torchblame.model.decisions.plan import UNCOMPILED, Plan, Rung, Watch
from torchblame.model.decisions.remedies import Remedy, RemedyKind, declared_write
from torchblame.model.protocol.outcome import Outcome
from torchblame.model.source import distinct

IN_EAGER = UNCOMPILED.watching(Watch.FAKES)
SURVEY = (IN_EAGER, IN_EAGER.at(Rung.DECOMPOSITION))

_OF_MEMORY = {Aspect.STRIDES, Aspect.STORAGE_OFFSET, Aspect.ALIASING, Aspect.UNDECLARED_ALIAS}
_OF_SCHEMA = {Aspect.UNDECLARED_MUTATION, Aspect.UNDECLARED_ALIAS}


def lying_fake(experiments: Experiments, run: FailingRun) -> Cause | None:
    if not wants_survey(experiments):
        return None
    survey(experiments)
    return guilty_fakes(experiments, run)


def wants_survey(experiments: Experiments) -> bool:
    scope = experiments.scope
    is_wanted = scope.includes(Kind.FAKE_KERNEL) or scope.includes(Kind.TRITON_KERNEL)
    return (
        is_wanted
        and scope.stage in (None, Stage.FAKE_TENSOR)
        and not (experiments.only_traces or experiments.exports_again)
    )


def survey(experiments: Experiments) -> list[Outcome]:
    """Checks the eager run, which works even when tracing dies, and the graphs whose ops eager never calls."""
    experiments.progress.question("Does a fake kernel disagree with the real one?")
    outcomes = experiments.once(SURVEY)
    mismatches = tuple(mismatch for outcome in reversed(outcomes) for mismatch in outcome.mismatches)
    coverage = sum((outcome.coverage for outcome in outcomes if outcome.coverage), Coverage())
    experiments.record(Findings(mismatches=mismatches, coverage=coverage))
    return outcomes


def guilty_fakes(experiments: Experiments, top: FailingRun) -> Cause | None:
    """Finds, among the mismatches on record, those whose remedy cures the run."""
    if cause := _missed_write(experiments, top):
        return cause
    is_wanted = experiments.scope.includes(Kind.FAKE_KERNEL)
    mismatches = [each for each in experiments.findings.mismatches if is_wanted and not each.kernel_writes]
    remedies = {remedy.id: (remedy, lie) for how in RemedyKind for lie in mismatches if (remedy := _remedy(how, lie))}
    if not remedies:
        return None
    experiments.progress.question("Does that explain the failure?")

    def ask(sets: Sequence[frozenset[str]]) -> list[Answer]:
        plans = [top.plan.without(ids) for ids in sets]
        spared = [{remedies[id][0].place for id in ids} for ids in sets]
        return [_judge(top, *each) for each in zip(plans, experiments.run(plans), spared, strict=True)]

    ids = smallest_cure(list(remedies), ask, width=experiments.width)
    if ids is None:
        return None
    # Breaking the graph at a built-in op also stops it being decomposed, lowered and fused. Splitting does all of
    # that too, and differs only in still trusting the promise. So splitting must not cure.
    for remedy, lie in map(remedies.__getitem__, ids):
        split = Remedy(RemedyKind.SPLIT, remedy.op, remedy.place)
        if remedy.how is RemedyKind.BREAK and not lie.custom:
            plan = top.plan.without([split.id, *(id for id in ids if id != remedy.id)])
            if experiments.run([plan])[0].failure is None:
                return None
    decisions = tuple(as_decision(remedies[id][1], id) for id in ids)
    conforms = all(remedies[id][0].how is RemedyKind.CONFORM for id in ids)
    proof = "fails as it is; passes when the real output is copied into the promised layout" if conforms else ""
    return Cause(decisions, Stage.FAKE_TENSOR, top, (top.plan.without(ids),), proof=proof)


def _missed_write(experiments: Experiments, top: FailingRun) -> Cause | None:
    """Finds the arguments of Triton kernels that must be declared written.

    Declaring a write also keeps the compiler from much else, so only those that were seen to change are tried.
    """
    mismatches = experiments.findings.mismatches if experiments.scope.includes(Kind.TRITON_KERNEL) else ()
    seen = {declared_write(each.op, name): (each, name) for each in mismatches[::-1] for name in each.kernel_writes}
    if not seen:
        return None
    experiments.progress.question("Does declaring what a Triton kernel writes cure it?")
    ids = smallest_cure(sorted(seen), experiments.asker(top, top.plan.without), width=experiments.width)
    if not ids:
        return None
    detail = "it writes to its argument `{}`, which the compiler takes for read-only"
    decisions = tuple(structs.replace(as_decision(seen[id][0], id), detail=detail.format(seen[id][1])) for id in ids)
    proof = "that argument changes in an eager launch; the program passes with only that write declared"
    return Cause(decisions, Stage.AOT_AUTOGRAD, top, (top.plan.without(ids),), proof=proof)


def as_decision(mismatch: Mismatch, id: str = "") -> Decision:
    direction = "backward" if mismatch.backward else None
    if mismatch.kernel_writes:
        source = distinct([*mismatch.source[:1], *filter(None, [mismatch.definition]), *mismatch.source[1:]])
        return Decision(Kind.TRITON_KERNEL, id, mismatch.op, (mismatch.op,), source, direction=direction)
    return Decision(Kind.FAKE_KERNEL, id, mismatch.op, (mismatch.op,), distinct(mismatch.source), direction=direction)


def _remedy(how: RemedyKind, mismatch: Mismatch) -> Remedy | None:
    aspects = {lie.aspect for lie in mismatch.lies}
    if how is RemedyKind.CONFORM:
        return Remedy(how, mismatch.op) if aspects <= _OF_MEMORY else None
    if not mismatch.source or (how is RemedyKind.SPLIT and not aspects & _OF_SCHEMA):
        return None
    return Remedy(how, mismatch.op, f"{mismatch.source[0].file}:{mismatch.source[0].line}")


def _judge(top: FailingRun, plan: Plan, outcome: Outcome, spared: set[str]) -> Answer:
    """Judges a remedy. A pass is void if other lines went uncompiled too, as after a graph break inside a loop."""
    answer = top.judge(plan, outcome)
    return Answer.VOID if answer is Answer.PASSES and _compiled(top.outcome) - _compiled(outcome) - spared else answer


def _compiled(outcome: Outcome) -> set[str]:
    return {f"{source.file}:{source.line}" for op in outcome.of(Kind.OP) for source in op.source[:1]}
