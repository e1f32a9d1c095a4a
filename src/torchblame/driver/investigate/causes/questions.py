"""One failing scene, and the questions that lead to one cause of it."""

from collections.abc import Iterator
from dataclasses import replace

from torchblame.driver.investigate import verdicts
from torchblame.driver.investigate.causes import autograd, corruption, fakes, layers
from torchblame.driver.investigate.causes.dynamo import guilty_statement, in_tracing, stale_graph, with_callees
from torchblame.driver.investigate.causes.ladder import descend, has_custom_backend, stage_of
from torchblame.driver.investigate.causes.locate import guilty_ops
from torchblame.driver.investigate.causes.settings import guilty_settings
from torchblame.driver.investigate.causes.shapes import guilty_shapes
from torchblame.driver.investigate.experiments import Experiments, FailingRun, InconclusiveError
from torchblame.driver.investigate.findings import Cause, Notebook, Scope
from torchblame.driver.investigate.job.reruns import guilty_cache
from torchblame.driver.search.answer import Answer
from torchblame.model.decisions.decision import CAPTURE, Kind, Stage
from torchblame.model.decisions.plan import Caches, Rung


class OtherStageError(InconclusiveError):
    """The failure enters at a stage that the user has ruled out."""


def candidates(experiments: Experiments, top: FailingRun, scope: Scope, notebook: Notebook) -> Iterator[Cause]:
    """Causes that are proven in their own scene, the most specific first. Each costs probes only when asked for."""
    if top.plan.caches is not Caches.OFF and not corruption.outlives_the_caches(experiments, top):
        notebook.learned.append("It fails only with the graph caches on.")
        if scope.includes(Kind.CACHE) and (cause := guilty_cache(experiments, top)):
            yield cause
        return

    if fakes.wants_survey(scope):
        fakes.survey(experiments, notebook)
        if cause := fakes.guilty_fakes(experiments, top, list(notebook.mismatches.values())):
            yield cause

    backward = autograd.needing_compiled_autograd(experiments, top) if scope.includes(Kind.COMPILED_AUTOGRAD) else None
    if backward is None:
        yield from _by_stage(experiments, top, scope, notebook)
        return
    notebook.learned.append("It fails only with compiled autograd.")
    if cause := autograd.guilty_capture(experiments, backward, scope):
        _require_stage(Stage.COMPILED_AUTOGRAD, scope)
        yield cause
        return
    needed = autograd.decision(backward, CAPTURE)
    within = replace(scope, stage=None) if scope.stage is Stage.COMPILED_AUTOGRAD else scope
    for cause in _by_stage(experiments, backward, within, notebook):
        yield replace(cause, conditions=(*cause.conditions, needed))
    yield autograd.compiling_as_cause(backward)


def _by_stage(experiments: Experiments, top: FailingRun, scope: Scope, notebook: Notebook) -> Iterator[Cause]:
    failing = descend(experiments, top, notebook)
    if not notebook.untested:
        notebook.stage = notebook.stage or stage_of(failing[0])
        experiments.tell_once(verdicts.entry_sentence(stage_of(failing[0])))
        _require_stage(stage_of(failing[0]), scope)
    for scene in failing:
        if _in_scope(stage_of(scene), scope):
            yield from (_in_dynamo if scene.plan.rung is Rung.DYNAMO else _in_backend)(
                experiments, scene, scope, notebook
            )


def _in_dynamo(experiments: Experiments, scene: FailingRun, scope: Scope, notebook: Notebook) -> Iterator[Cause]:
    shapes = guilty_shapes(experiments, scene, scope)
    # A static size has the function traced anew for each value, and that alone cures a missing guard.
    is_shapes = shapes and (shapes.decisions[0].kind is Kind.DUCK_SIZING or not stale_graph(experiments, scene, scope))
    if shapes and is_shapes:
        yield replace(shapes, stage=Stage.DYNAMO)

    stale = stale_graph(experiments, scene, scope)
    if scope.includes(Kind.SETTING) and (cause := guilty_settings(experiments, scene, scope)):
        yield replace(cause, conditions=stale.decisions if stale else ())
    if stale:
        yield replace(stale, stage=Stage.DYNAMO, conditions=shapes.decisions if shapes else ())
    if shapes and not is_shapes:
        yield replace(shapes, stage=Stage.DYNAMO)

    if scope.one_frame and scope.includes(Kind.STATEMENT) and (cause := guilty_statement(experiments, scene)):
        yield with_callees(cause, scene)
    if scope.includes(Kind.STATEMENT) or scope.includes(Kind.FUNCTION):
        yield from (cause for cause in in_tracing(experiments, scene) if scope.includes(cause.decisions[0].kind))


def _in_backend(experiments: Experiments, whole: FailingRun, scope: Scope, notebook: Notebook) -> Iterator[Cause]:
    graph, scene = None, whole
    if len(scene.decisions(Kind.GRAPH)) > 1 or Kind.GRAPH in scope.kinds:
        graph, scene = layers.search_layer(experiments, scene, (Kind.GRAPH,))
        if graph:
            notebook.learned.append(f"It fails with nothing compiled but {graph}.")

    cause, bare = layers.peel(experiments, scene, _layers(scene, scope, notebook))
    if cause:
        yield cause
        bare = scene

    if scope.includes(Kind.BACKEND) and (cause := _guilty_backend(experiments, whole, bare)):
        yield cause
    # Shapes and some settings rename the graphs, so the plan must name none.
    unnamed = whole.plan if bare.plan.reopened([Kind.GRAPH]).on else bare.plan.reopened([Kind.GRAPH])
    if experiments.answer(bare, unnamed) is Answer.FAILS:
        if scope.includes(Kind.SETTING) and (cause := guilty_settings(experiments, experiments.scene(unnamed), scope)):
            yield cause
        if cause := guilty_shapes(experiments, experiments.scene(unnamed), scope):
            yield replace(cause, stage=stage_of(whole))
    if scope.includes(Kind.OP) and bare.decisions(Kind.OP) and (cause := guilty_ops(experiments, bare)):
        yield cause

    if scope.includes(Kind.DIRECTION) and scene.decisions(Kind.DIRECTION):
        yield from filter(None, [layers.search_layer(experiments, scene, (Kind.DIRECTION,))[0]])
    if scope.includes(Kind.GRAPH) and scene.decisions(Kind.GRAPH):
        graph = graph or layers.search_layer(experiments, whole, (Kind.GRAPH,))[0]
        if graph:
            yield replace(graph, stage=stage_of(whole))


def _layers(scene: FailingRun, scope: Scope, notebook: Notebook) -> list[layers.Layer]:
    """The kinds of decision that this rung adds to the one below. A custom backend may have its own of any kind."""
    found = layers.AOT_AUTOGRAD
    if scene.plan.rung is Rung.FULL:
        everything = has_custom_backend(scene.outcome) or scope.kinds or Rung.DECOMPOSITION not in notebook.ladder
        found = layers.INDUCTOR + (found if everything else ())
    return [wanted for layer in found if (wanted := tuple(filter(scope.includes, layer)))]


def _guilty_backend(experiments: Experiments, whole: FailingRun, bare: FailingRun) -> Cause | None:
    """A custom backend is to blame if the rungs below pass, and so does the Inductor that it may be built on."""
    backends = bare.decisions(Kind.BACKEND)
    if not backends:
        return None
    experiments.progress.question("Is it the custom backend?")
    uses_inductor = bool(whole.decisions(Kind.DIRECTION, Kind.PASS))
    control = bare.plan.at(Rung.INDUCTOR) if uses_inductor else bare.plan.without(b.id for b in backends)
    return (
        Cause(tuple(backends), None, bare, (control,)) if experiments.answer(bare, control) is Answer.PASSES else None
    )


def _in_scope(stage: Stage | None, scope: Scope) -> bool:
    # The partitioner belongs to AOTAutograd, and some decompositions come with it, so these two overlap.
    overlapping = {Stage.AOT_AUTOGRAD, Stage.DECOMPOSITION}
    return scope.stage in (None, stage or Stage.INDUCTOR) or {stage, scope.stage} == overlapping


def _require_stage(entry: Stage | None, scope: Scope) -> None:
    if scope.stage and not _in_scope(entry, scope):
        raise OtherStageError(
            f"the failure enters at {entry.value if entry else 'the custom backend'}, not at {scope.stage.value}",
            "Run again without --stage.",
        )
