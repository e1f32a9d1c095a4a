"""Is a culprit only where the fault shows? What comes before it may be the cause, and so may what several share.

Many switches upstream cure a failure merely by taking the culprit away. So the evidence asked for here is that the
culprits are made as before, and no longer go wrong.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from msgspec import structs

from torchblame.driver.investigate.causes.layers import search_layer
from torchblame.driver.investigate.causes.settings import guilty_settings
from torchblame.driver.investigate.experiments import Experiments
from torchblame.driver.investigate.explanation import Cause
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.driver.search.answer import Answer
from torchblame.driver.search.boundary import first_true
from torchblame.driver.search.minimise import smallest_cure
from torchblame.model.decisions.decision import Decision, namesakes_id
from torchblame.model.decisions.kinds import Kind, Stage, Trait, kinds_with

_READS_MEMORY = Trait.COMPUTES_OPS | Trait.SHAPES_LOOPS | Trait.PLACES_DATA
_PASSES_ALONE = "passes with only this off, while each decision that it shows in is made as before"
_MAKES_THEM = "passes with only this off; each decision that it shows in comes from it, and fails alone"


def guilty_fallback(experiments: Experiments, run: FailingRun) -> Cause | None:
    """Finds the fallbacks whose results must be copied, where no generated kernel is needed for the failure."""
    if run.failure.compiling or not run.decisions(Kind.FALLBACK):
        return None
    experiments.progress.question("Does copying the results of fallbacks cure it?")
    is_cured = experiments.answer(run, run.plan.only([Kind.FALLBACK])) is Answer.PASSES
    return search_layer(experiments, run, (Kind.FALLBACK,))[0] if is_cured else None


def producer_first(experiments: Experiments, top: FailingRun, cause: Cause) -> Iterator[Cause]:
    """Yields the cause, after the fallback whose result it is given if it goes right on a copy of that result."""
    witness = cause.witness
    is_asked = cause.kind.has(_READS_MEMORY) and cause.kind is not Kind.FALLBACK and not witness.failure.compiling
    if is_asked and experiments.scope.includes(Kind.FALLBACK):
        # An op whose lowering is off is a fallback too, but only hands on what it was given.
        own = {each.id for each in top.decisions(Kind.FALLBACK)}
        suspects = {each.id: each for each in witness.decisions(Kind.FALLBACK) if each.id in own}
        if suspects:
            experiments.progress.question("Is it what a fallback gives it?")
        if ids := smallest_cure(list(suspects), experiments.asker(witness, witness.plan.without)):
            guilty = tuple(suspects[id] for id in ids)
            control = witness.plan.without(ids)
            yield Cause(guilty, Stage.INDUCTOR, witness, (control,), cause.conditions, symptoms=cause.decisions[:1])
    yield cause


def shared_cause(experiments: Experiments, top: FailingRun, causes: Sequence[Cause]) -> Cause | None:
    """Finds one cause behind several, each of which fails alone. The run passes with only that one off."""
    experiments.progress.question("Do they share a cause?")
    return (
        _shared_decision(experiments, top, causes)
        or _shared_op(experiments, top, causes)
        or _shared_setting(experiments, top, causes)
    )


def _shared_decision(experiments: Experiments, top: FailingRun, causes: Sequence[Cause]) -> Cause | None:
    """Tries the passes, decompositions and the like that are on wherever one of the causes fails."""
    guilty = {each.kind for cause in causes for each in cause.decisions}
    for kind in reversed(kinds_with(Trait.FEEDS)):
        if kind in guilty or not experiments.scope.includes(kind):
            continue
        common = set.intersection(*({namesakes_id(each) for each in c.witness.decisions(kind)} for c in causes))
        found = _one_name(experiments, top, causes, [d for d in top.decisions(kind) if namesakes_id(d) in common])
        if not found:
            continue
        control = top.plan.without(each.id for each in found)
        alike = tuple(each.id for each in found[1:])
        cause = Cause((found[0],), kind.row.stage or causes[0].stage, top, (control,), alike=alike)
        if _are_as_before(experiments, top, causes, cause):
            return _showing_in(cause, causes, _PASSES_ALONE)
        # A lowering goes away only with its node, so this made all their nodes.
        if all(each.kind.has(Trait.COMPUTES_OPS) for each in causes) and _fail_alike(causes):
            return _showing_in(cause, causes, _MAKES_THEM)
    return None


def _shared_op(experiments: Experiments, top: FailingRun, causes: Sequence[Cause]) -> Cause | None:
    """Takes loops for one cause if they all hold one op, and none goes wrong when that op is not in it."""
    first = causes[0]
    if not first.kind.has(Trait.SHAPES_LOOPS) or any(each.kind is not first.kind for each in causes):
        return None
    ops = set.intersection(*({op for each in cause.decisions for op in each.ops} for cause in causes))
    lowerings = [each for each in top.decisions(Kind.LOWERING) if not ops.isdisjoint(each.ops[:1])]
    if not _fail_alike(causes) or not (found := _one_name(experiments, top, causes, lowerings)):
        return None
    loops = (each.id for each in top.decisions(first.kind) if found[0].ops[0] in each.ops)
    others = [id for id in (*(id for cause in causes for id in cause.ids), *loops) if id not in first.ids]
    loop = structs.replace(first.decisions[0], detail=f"every loop that goes wrong computes {found[0].ops[0]}")
    cause = replace(first, decisions=(loop, *first.decisions[1:])).with_alike(others)
    return cause if experiments.answer(top, top.plan.without(cause.ids)) is Answer.PASSES else None


def _shared_setting(experiments: Experiments, top: FailingRun, causes: Sequence[Cause]) -> Cause | None:
    if not experiments.scope.includes(Kind.SETTING) or any(each.kind.has(Trait.CONFIGURES) for each in causes):
        return None
    cause = guilty_settings(experiments, top)
    if cause and len(cause.decisions) == 1 and _are_as_before(experiments, top, causes, cause):
        return _showing_in(cause, causes, _PASSES_ALONE)
    return None


def _one_name(
    experiments: Experiments, top: FailingRun, causes: Sequence[Cause], suspects: Sequence[Decision]
) -> list[Decision]:
    """Returns decisions of one name that cure the run, with one first that cannot be spared. There may be none."""
    lines = {source for cause in causes for each in cause.decisions for source in each.source[:1]}
    by_name: dict[str, list[Decision]] = defaultdict(list)
    for each in sorted(suspects, key=lambda each: lines.isdisjoint(each.source)):
        by_name[namesakes_id(each)].append(each)
    ask = experiments.asker(top, lambda names: top.plan.without(each.id for name in names for each in by_name[name]))
    names = smallest_cure(list(by_name), ask, width=experiments.width)
    if names is None or len(names) > 1:
        return []
    group = by_name[names[0]]

    def cures(counts: Sequence[int]) -> list[bool]:
        plans = [top.plan.without(each.id for each in group[:count]) for count in counts]
        return [answer is Answer.PASSES for answer in experiments.answers(top, plans)]

    return group[: first_true(cures, 0, len(group), width=experiments.width, guesses=[1])][::-1]


def _are_as_before(experiments: Experiments, top: FailingRun, causes: Sequence[Cause], shared: Cause) -> bool:
    """Whether, with the shared cause off, each culprit is still made and concerns the same ops."""
    before = {each.id: each for each in top.outcome.decisions}
    now = {each.id: each.ops for each in experiments.run([shared.control])[0].decisions}
    return all(now.get(each.id) == before.get(each.id, each).ops for cause in causes for each in cause.decisions)


def _fail_alike(causes: Sequence[Cause]) -> bool:
    return all(cause.witness.failure.same_as(causes[0].witness.failure) for cause in causes)


def _showing_in(shared: Cause, causes: Sequence[Cause], proof: str) -> Cause:
    return replace(shared, symptoms=tuple(cause.decisions[0] for cause in causes), proof=proof)
