"""One failing scene, and the questions that lead to one cause of it."""

from collections.abc import Iterator
from dataclasses import replace

from torchblame.investigate import layers
from torchblame.investigate.findings import Cause, Notebook, Scope
from torchblame.investigate.lab import InconclusiveError, Lab, Scene
from torchblame.investigate.ladder import descend, has_custom_backend, stage_of
from torchblame.investigate.locate import guilty_ops
from torchblame.investigate.reproduce import guilty_cache
from torchblame.investigate.settings import guilty_settings
from torchblame.model.decision import Kind, Stage
from torchblame.model.plan import Caches, Rung
from torchblame.search.answer import Answer


def candidates(lab: Lab, top: Scene, scope: Scope, notebook: Notebook) -> Iterator[Cause]:
    """Causes that are proven in their own scene, the most specific first. Each costs probes only when asked for."""
    if top.plan.caches is not Caches.OFF:
        notebook.learned.append("It fails only with the graph caches on.")
        if scope.includes(Kind.CACHE) and (cause := guilty_cache(lab, top)):
            yield cause
        return

    failing = descend(lab, top, notebook)
    notebook.stage = notebook.stage or stage_of(failing[0])
    for scene in _in_scope(failing, scope):
        yield from _at_rung(lab, scene, scope, notebook)


def _at_rung(lab: Lab, whole: Scene, scope: Scope, notebook: Notebook) -> Iterator[Cause]:
    graph, scene = None, whole
    if len(scene.decisions(Kind.GRAPH)) > 1 or Kind.GRAPH in scope.kinds:
        graph, scene = layers.search_layer(lab, scene, (Kind.GRAPH,))
        if graph:
            notebook.learned.append(f"It fails with nothing compiled but {graph}.")

    cause, bare = layers.peel(lab, scene, _layers(scene, scope))
    if cause:
        yield cause
        bare = scene

    if scope.includes(Kind.BACKEND) and (cause := _guilty_backend(lab, whole, bare)):
        yield cause
    # Some settings rename the graphs, so all of them must be on.
    unnarrowed = bare.plan.reopened([Kind.GRAPH])
    if scope.includes(Kind.SETTING) and lab.answer(bare, unnarrowed) is Answer.FAILS:
        yield from filter(None, [guilty_settings(lab, lab.scene(unnarrowed), scope)])
    if scope.includes(Kind.OP) and bare.decisions(Kind.OP) and (cause := guilty_ops(lab, bare)):
        yield cause

    if scope.includes(Kind.DIRECTION) and scene.decisions(Kind.DIRECTION):
        yield from filter(None, [layers.search_layer(lab, scene, (Kind.DIRECTION,))[0]])
    if scope.includes(Kind.GRAPH) and scene.decisions(Kind.GRAPH):
        graph = graph or layers.search_layer(lab, whole, (Kind.GRAPH,))[0]
        if graph:
            yield replace(graph, stage=stage_of(whole))


def _layers(scene: Scene, scope: Scope) -> list[layers.Layer]:
    """The kinds of decision that this rung adds to the one below. A custom backend may have its own of any kind."""
    found = layers.AOT_AUTOGRAD
    if scene.plan.rung is Rung.FULL:
        everything = has_custom_backend(scene.outcome) or scope.kinds
        found = layers.INDUCTOR + (found if everything else ())
    return [wanted for layer in found if (wanted := tuple(filter(scope.includes, layer)))]


def _guilty_backend(lab: Lab, whole: Scene, bare: Scene) -> Cause | None:
    """A custom backend is to blame if the rungs below pass, and so does the Inductor that it may be built on."""
    backends = bare.decisions(Kind.BACKEND)
    if not backends:
        return None
    lab.progress.question("Is it the custom backend?")
    uses_inductor = bool(whole.decisions(Kind.DIRECTION, Kind.PASS))
    control = bare.plan.at(Rung.INDUCTOR) if uses_inductor else bare.plan.without(b.id for b in backends)
    return Cause(tuple(backends), None, bare, (control,)) if lab.answer(bare, control) is Answer.PASSES else None


def _in_scope(failing: list[Scene], scope: Scope) -> list[Scene]:
    if scope.stage is None:
        return failing
    # The partitioner belongs to AOTAutograd, and some decompositions come with it, so these two overlap.
    shared = {Stage.AOT_AUTOGRAD, Stage.DECOMPOSITION}
    wanted = shared if scope.stage in shared else {scope.stage}
    entry = failing[0]
    if (stage_of(entry) or Stage.INDUCTOR) not in wanted:
        where = stage_of(entry)
        raise InconclusiveError(
            f"the failure enters at {where.value if where else 'the custom backend'}, not at {scope.stage.value}",
            "Run again without --stage.",
        )
    return [scene for scene in failing if (stage_of(scene) or Stage.INDUCTOR) in wanted]
