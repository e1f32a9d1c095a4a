"""Which kind of decision does the failure need, and which decisions of that kind?

Many switches cure one bug, because each takes away something that the bug needs. So kinds are switched off from the
last that the compiler applies to the first, and stay off for as long as the failure remains. The first kind that
cannot be spared is the most specific explanation, and is searched with all the later ones off.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from torchblame.driver.investigate.experiments import Experiments, FailingRun
from torchblame.driver.investigate.findings import Cause
from torchblame.driver.search.answer import Answer
from torchblame.driver.search.boundary import first_true
from torchblame.driver.search.minimise import isolate
from torchblame.model.checks.kernels import KernelError
from torchblame.model.decisions.decision import Decision, Kind, Stage
from torchblame.model.decisions.plan import Plan
from torchblame.model.source import Source

Layer = tuple[Kind, ...]

REWRITES: Layer = (Kind.PASS, Kind.PATTERN)
INDUCTOR: tuple[Layer, ...] = (
    (Kind.CUDAGRAPHS,),
    (Kind.INPLACE,),
    (Kind.FUSION,),
    (Kind.VECTORIZATION,),
    (Kind.LOWERING,),
    REWRITES,
)
AOT_AUTOGRAD: tuple[Layer, ...] = ((Kind.CSE,), (Kind.PARTITIONER,), (Kind.DECOMPOSITION,))

_STAGES = {
    **{kind: Stage.INDUCTOR for layer in INDUCTOR for kind in layer},
    Kind.DIRECTION: Stage.INDUCTOR,
    Kind.CSE: Stage.AOT_AUTOGRAD,
    Kind.PARTITIONER: Stage.AOT_AUTOGRAD,
    Kind.DECOMPOSITION: Stage.DECOMPOSITION,
}


def peel(experiments: Experiments, scene: FailingRun, layers: Sequence[Layer]) -> tuple[Cause | None, FailingRun]:
    """The cause among these layers, if there is one, and the scene with as many layers off as still fails."""
    if hinted := _in_the_wrong_kernel(experiments, scene, layers):
        return hinted, hinted.witness
    while layers := [layer for layer in layers if scene.decisions(*layer)]:
        experiments.progress.question("Which kind of decision does it need?")
        spared = _spared(experiments, scene, layers)
        if spared:
            scene = experiments.scene(_closing(scene.plan, layers[:spared]))
        if spared == len(layers):
            break
        layer, layers = layers[spared], layers[spared + 1 :]
        cause, narrowed = search_layer(experiments, _past_other_failures(experiments, scene, layer, layers), layer)
        if cause:
            return cause, narrowed
        if narrowed.plan.closed == scene.plan.only(layer).closed:
            scene = narrowed
    return None, scene


def search_layer(experiments: Experiments, scene: FailingRun, layer: Layer) -> tuple[Cause | None, FailingRun]:
    """The smallest set in one layer that fails with the rest of it off, and the scene with only that set on."""
    suspects = {decision.id: decision for decision in scene.decisions(*layer)}
    experiments.progress.question(f"Which {' or '.join(kind.value for kind in layer)}?")
    found = isolate(
        list(suspects),
        experiments.asker(scene, lambda ids: scene.plan.only(layer, ids)),
        width=experiments.width,
        likely=behind(experiments.divergence, suspects.values()) or likely(scene, list(suspects.values())),
        favourite=_loop_of(experiments.divergence, suspects.values()) or _foreign(suspects.values()),
        narrowed=experiments.progress.suspects,
    )
    if found is None:
        return None, scene
    witness = experiments.scene(scene.plan.only(layer, [*found.needed, *found.supporting]))
    # An enclosing decomposition is needed only to get to the one inside it.
    parents = {suspects[id].parent for id in found.needed}
    as_seen = suspects | {decision.id: decision for decision in witness.outcome.decisions}
    guilty = tuple(as_seen[id] for id in found.needed if id not in parents)
    if not guilty:
        return None, witness
    on = {*found.needed, *found.supporting}
    controls = tuple(scene.plan.only(layer, on - {decision.id}) for decision in guilty)
    is_foretold = len(on) == 1 and _is_pointed_at(experiments, scene, guilty[0])
    return Cause(guilty, _STAGES.get(guilty[0].kind), witness, controls, is_foretold=is_foretold), witness


def _is_pointed_at(experiments: Experiments, scene: FailingRun, decision: Decision) -> bool:
    """Whether the compiler died in this very decision, or it went into the kernel that is wrong on right inputs."""
    if scene.failure.compiling:
        return decision.id == scene.outcome.last_decision
    return experiments.divergence is not None and decision.id in experiments.divergence.lowerings


def without_rewrites(cause: Cause) -> Plan | None:
    """For a decision that passes and patterns may have set the stage for, its witness with none of those."""
    comes_later = cause.decisions[0].kind in (Kind.LOWERING, Kind.VECTORIZATION, Kind.FUSION, Kind.INPLACE)
    return cause.witness.plan.only(REWRITES) if comes_later and cause.witness.decisions(*REWRITES) else None


def with_rewrites_needed(experiments: Experiments, cause: Cause) -> Cause:
    """Adds the passes and patterns that set the stage for it, if any does."""
    witness, plan = cause.witness, without_rewrites(cause)
    if plan is None or experiments.answer(witness, plan) is not Answer.PASSES:
        return cause
    rewrites, _ = search_layer(experiments, witness, REWRITES)
    return replace(cause, conditions=(*cause.conditions, *rewrites.decisions)) if rewrites else cause


def likely(scene: FailingRun, suspects: Sequence[Decision]) -> set[str]:
    """A compiler that dies does so in the decision it met last. Otherwise, favour those that changed something."""
    if scene.failure.compiling and suspects:
        died_here = any(decision.id == scene.outcome.last_decision for decision in suspects)
        if died_here or suspects[-1].kind in (Kind.GRAPH, Kind.FUNCTION):
            return {suspects[-1].id}
    return {decision.id for decision in suspects if decision.ops}


def behind(kernel: KernelError | None, suspects: Iterable[Decision]) -> set[str]:
    """The decisions that went into a kernel: its lowerings, and what was done to the loops on its lines."""
    if kernel is None:
        return set()
    loops, lines = (Kind.FUSION, Kind.VECTORIZATION, Kind.INPLACE), set(kernel.sources)
    return {d.id for d in suspects if d.id in kernel.lowerings or (d.kind in loops and not lines.isdisjoint(d.source))}


def about_main_op(ops: Sequence[str], lines: Sequence[Source], suspects: Iterable[Decision]) -> str | None:
    """A loop or a kernel stands for its first op, on its first line. This is the id of a decision that does too."""
    return next((d.id for d in suspects if (d.ops[:1], d.source[:1]) == (ops[:1], lines[:1])), None)


def _foreign(suspects: Iterable[Decision]) -> str | None:
    """The first that is not torch's own, and that changed something."""
    return next((decision.id for decision in suspects if decision.is_foreign and decision.ops), None)


def _loop_of(kernel: KernelError | None, suspects: Iterable[Decision]) -> str | None:
    """The vectorization of the very loop whose result is wrong."""
    loops = (decision for decision in suspects if decision.kind is Kind.VECTORIZATION)
    return about_main_op(kernel.ops, kernel.sources, loops) if kernel else None


def _in_the_wrong_kernel(experiments: Experiments, scene: FailingRun, layers: Sequence[Layer]) -> Cause | None:
    """If the lowerings of the wrong kernel are enough, the others need never be built into unfused kernels."""
    present = [layer for layer in layers if scene.decisions(*layer)]
    hinted = behind(experiments.divergence, scene.decisions(Kind.LOWERING))
    if not hinted or (Kind.LOWERING,) not in present:
        return None
    experiments.progress.question("Which kind of decision does it need?")
    none = _closing(scene.plan, present[: present.index((Kind.LOWERING,)) + 1])
    scalar = none.only([Kind.LOWERING], hinted)
    answers = experiments.answers(scene, [scalar, none])
    if answers == [Answer.FAILS, Answer.PASSES]:
        return search_layer(experiments, experiments.scene(scalar), (Kind.LOWERING,))[0]
    if answers[0] is not Answer.PASSES or (Kind.VECTORIZATION,) not in present:
        return None
    if experiments.answer(scene, vectorized := scalar.reopened([Kind.VECTORIZATION])) is not Answer.FAILS:
        return None
    # Any other loop may exist only because the ops around it are not lowered.
    cause = search_layer(experiments, experiments.scene(vectorized), (Kind.VECTORIZATION,))[0]
    return cause if cause and len(cause.decisions) == 1 and _loop_of(experiments.divergence, cause.decisions) else None


def _spared(experiments: Experiments, scene: FailingRun, layers: Sequence[Layer]) -> int:
    """How many of the layers can be off, one after another, before the failure goes."""

    def gone(counts: Sequence[int]) -> list[bool]:
        plans = [_closing(scene.plan, layers[:count]) for count in counts]
        return [answer is not Answer.FAILS for answer in experiments.answers(scene, plans)]

    # With lowerings off there are no kernels to build, which makes that the cheapest place to start.
    lowering = next((index for index, layer in enumerate(layers) if Kind.LOWERING in layer), len(layers) - 1)
    beside = lowering + 2 if experiments.kernels and not experiments.divergence else lowering
    guesses = (lowering + 1, beside, *[lowering - 1] * bool(experiments.divergence))
    return first_true(gone, 0, len(layers) + 1, width=experiments.width, guesses=guesses) - 1


def _past_other_failures(
    experiments: Experiments, scene: FailingRun, layer: Layer, earlier: Sequence[Layer]
) -> FailingRun:
    """With this layer off, a second fault in an earlier one may show. If so, that layer goes off too."""
    plan = _closing(scene.plan, earlier)
    masked = earlier and experiments.answer(scene, scene.plan.only(layer)) is Answer.OTHER
    return experiments.scene(plan) if masked and experiments.answer(scene, plan) is Answer.FAILS else scene


def _closing(plan: Plan, layers: Sequence[Layer]) -> Plan:
    return plan.only([kind for layer in layers for kind in layer])
