"""Which kind of decision does the failure need, and which decisions of that kind?

Many switches cure one bug, because each takes away something that the bug needs. So kinds are switched off from the
last that the compiler applies to the first, and stay off for as long as the failure remains. The first kind that
cannot be spared is the most specific explanation, and is searched with all the later ones off.
"""

from collections.abc import Sequence
from itertools import groupby

from torchblame.driver.investigate.causes.hints import behind, foreign, is_pointed_at, likely, loop_of
from torchblame.driver.investigate.causes.ladder import has_custom_backend
from torchblame.driver.investigate.experiments import Experiments
from torchblame.driver.investigate.explanation import Cause
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.driver.search.answer import Answer
from torchblame.driver.search.boundary import first_true
from torchblame.driver.search.minimise import isolate
from torchblame.model.decisions.kinds import KINDS, Kind, Stage, Trait
from torchblame.model.decisions.plan import Plan, Rung

Layer = tuple[Kind, ...]


def guilty_decisions(experiments: Experiments, run: FailingRun) -> Cause | FailingRun:
    """Returns the cause among this rung's layers, or else the run with as many of them off as still fails."""
    layers = _layers_to_search(experiments, run)
    if hinted := _in_the_wrong_kernel(experiments, run, layers):
        return hinted
    while layers := [layer for layer in layers if run.decisions(*layer)]:
        experiments.progress.question("Which kind of decision does it need?")
        spared = _spared(experiments, run, layers)
        if spared:
            run = experiments.failing_run(_closing(run.plan, layers[:spared]))
        if spared == len(layers):
            break
        layer, layers = layers[spared], layers[spared + 1 :]
        cause, narrowed = search_layer(experiments, _past_other_failures(experiments, run, layer, layers), layer)
        if cause:
            return cause
        if narrowed.plan.closed == run.plan.only(layer).closed:
            run = narrowed
    return run


def _layers() -> list[Layer]:
    """Returns the layers of the table of kinds, the last applied first."""
    runs = groupby((kind for kind in KINDS if kind.row.layer), lambda kind: kind.row.layer)
    return [tuple(kinds) for _, kinds in runs][::-1]


def _layers_to_search(experiments: Experiments, run: FailingRun) -> list[Layer]:
    """Returns those that this rung adds to the one below. A custom backend may have its own of any kind."""
    scope, is_top = experiments.scope, run.plan.rung is Rung.FULL
    is_lower_known = any(step.rung is Rung.DECOMPOSITION for step in experiments.findings.ladder)
    with_lower = not is_top or has_custom_backend(run.outcome) or scope.kinds or not is_lower_known
    found = [layer for layer in _layers() if (is_top if layer[0].row.stage is Stage.INDUCTOR else with_lower)]
    return [wanted for layer in found if (wanted := tuple(filter(scope.includes, layer)))]


def _rewrites() -> Layer:
    return next(layer for layer in _layers() if Kind.PASS in layer)


def search_layer(experiments: Experiments, run: FailingRun, layer: Layer) -> tuple[Cause | None, FailingRun]:
    """Returns the smallest set in one layer that fails with the rest of it off, and the run with only that set on."""
    suspects = {decision.id: decision for decision in run.decisions(*layer)}
    experiments.progress.question(f"Which {' or '.join(kind.value for kind in layer)}?")
    found = isolate(
        list(suspects),
        experiments.asker(run, lambda ids: run.plan.only(layer, ids)),
        width=experiments.width,
        likely=behind(experiments.divergence, suspects.values()) or likely(run, list(suspects.values())),
        favourite=loop_of(experiments.divergence, suspects.values()) or foreign(suspects.values()),
        narrowed=experiments.progress.suspects,
    )
    if found is None:
        return None, run
    on = {*found.needed, *found.supporting}
    witness = experiments.failing_run(run.plan.only(layer, on))
    # An enclosing decomposition is needed only to get to the one inside it.
    parents = {suspects[id].parent for id in found.needed}
    as_seen = suspects | {decision.id: decision for decision in witness.outcome.decisions}
    guilty = tuple(as_seen[id] for id in found.needed if id not in parents)
    if not guilty:
        return None, witness
    controls = tuple(run.plan.only(layer, on - {decision.id}) for decision in guilty)
    is_foretold = len(on) == 1 and is_pointed_at(experiments, run, guilty[0])
    return Cause(guilty, guilty[0].kind.row.stage, witness, controls, is_foretold=is_foretold), witness


def without_rewrites(cause: Cause) -> Plan | None:
    """Returns its witness with no pass or pattern, if those may have set the stage for it."""
    comes_later = cause.kind.has(Trait.COMPUTES_OPS | Trait.SHAPES_LOOPS | Trait.PLACES_DATA)
    return cause.witness.plan.only(_rewrites()) if comes_later and cause.witness.decisions(*_rewrites()) else None


def with_rewrites_needed(experiments: Experiments, cause: Cause) -> Cause:
    """Adds the passes and patterns that set the stage for it, if any does."""
    witness, plan = cause.witness, without_rewrites(cause)
    if plan is None or experiments.answer(witness, plan) is not Answer.PASSES:
        return cause
    rewrites, _ = search_layer(experiments, witness, _rewrites())
    return cause.needing(rewrites.decisions) if rewrites else cause


def _in_the_wrong_kernel(experiments: Experiments, run: FailingRun, layers: Sequence[Layer]) -> Cause | None:
    """Searches the lowerings and the loop of the wrong kernel alone, which spares building the other kernels."""
    present = [layer for layer in layers if run.decisions(*layer)]
    hinted = behind(experiments.divergence, run.decisions(Kind.LOWERING))
    if not hinted or (Kind.LOWERING,) not in present:
        return None
    experiments.progress.question("Which kind of decision does it need?")
    none = _closing(run.plan, present[: present.index((Kind.LOWERING,)) + 1])
    scalar = none.only([Kind.LOWERING], hinted)
    answers = experiments.answers(run, [scalar, none])
    if answers == [Answer.FAILS, Answer.PASSES]:
        return search_layer(experiments, experiments.failing_run(scalar), (Kind.LOWERING,))[0]
    if answers[0] is not Answer.PASSES or (Kind.VECTORIZATION,) not in present:
        return None
    if (vectorized := experiments.still_failing(run, scalar.reopened([Kind.VECTORIZATION]))) is None:
        return None
    # Any other loop may exist only because the ops around it are not lowered.
    cause = search_layer(experiments, vectorized, (Kind.VECTORIZATION,))[0]
    return cause if cause and len(cause.decisions) == 1 and loop_of(experiments.divergence, cause.decisions) else None


def _spared(experiments: Experiments, run: FailingRun, layers: Sequence[Layer]) -> int:
    """Returns how many of the layers can be off, one after another, before the failure goes."""

    def gone(counts: Sequence[int]) -> list[bool]:
        plans = [_closing(run.plan, layers[:count]) for count in counts]
        return [answer is not Answer.FAILS for answer in experiments.answers(run, plans)]

    # With lowerings off there are no kernels to build, which makes that the cheapest place to start.
    lowering = next((index for index, layer in enumerate(layers) if Kind.LOWERING in layer), len(layers) - 1)
    beside = lowering + 2 if experiments.kernels and not experiments.divergence else lowering
    guesses = (lowering + 1, beside, *([lowering - 1] if experiments.divergence else []))
    return first_true(gone, 0, len(layers) + 1, width=experiments.width, guesses=guesses) - 1


def _past_other_failures(
    experiments: Experiments, run: FailingRun, layer: Layer, earlier: Sequence[Layer]
) -> FailingRun:
    """Returns the run with the earlier layers off, if a second fault in those shows once this layer is off."""
    if earlier and experiments.answer(run, run.plan.only(layer)) is Answer.OTHER:
        return experiments.still_failing(run, _closing(run.plan, earlier)) or run
    return run


def _closing(plan: Plan, layers: Sequence[Layer]) -> Plan:
    return plan.only([kind for layer in layers for kind in layer])
