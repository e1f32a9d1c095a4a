"""Which graphs does it need? If no finer decision explains it, is it the backend, a direction or a whole graph?"""

from dataclasses import replace

from torchblame.driver.investigate.causes.ladder import stage_of, uses_inductor
from torchblame.driver.investigate.causes.layers import search_layer
from torchblame.driver.investigate.causes.shapes import guilty_shapes
from torchblame.driver.investigate.experiments import Experiments
from torchblame.driver.investigate.explanation import Cause
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.driver.search.answer import Answer
from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import Rung


def with_guilty_graphs_alone(experiments: Experiments, run: FailingRun) -> FailingRun:
    narrowed = run
    if len(run.decisions(Kind.GRAPH)) > 1 or Kind.GRAPH in experiments.scope.kinds:
        graph, narrowed = search_layer(experiments, run, (Kind.GRAPH,))
        if graph:
            experiments.learn(f"It fails with nothing compiled but {graph}.")
    return replace(narrowed, with_all_graphs=run)


def guilty_backend(experiments: Experiments, run: FailingRun) -> Cause | None:
    """Blames a custom backend if the Inductor that it may be built on passes, as the rungs below do."""
    backends = run.decisions(Kind.BACKEND)
    if not backends:
        return None
    experiments.progress.question("Is it the custom backend?")
    is_inductors = uses_inductor((run.with_all_graphs or run).outcome)
    control = run.plan.at(Rung.INDUCTOR) if is_inductors else run.plan.without(each.id for each in backends)
    return Cause(tuple(backends), None, run, (control,)) if experiments.answer(run, control) is Answer.PASSES else None


def naming_no_graph(experiments: Experiments, run: FailingRun) -> FailingRun | None:
    """Returns the run under a plan that holds no graph's id, since shapes and some settings rename the graphs."""
    plan = run.plan.reopened([Kind.GRAPH])
    return experiments.still_failing(run, (run.with_all_graphs or run).plan if plan.on else plan)


def guilty_shape(experiments: Experiments, run: FailingRun) -> Cause | None:
    cause = guilty_shapes(experiments, run)
    return cause and replace(cause, stage=stage_of(run.with_all_graphs or run))


def guilty_direction(experiments: Experiments, run: FailingRun) -> Cause | None:
    narrowed = with_guilty_graphs_alone(experiments, run)
    return search_layer(experiments, narrowed, (Kind.DIRECTION,))[0] if narrowed.decisions(Kind.DIRECTION) else None


def guilty_graph(experiments: Experiments, run: FailingRun) -> Cause | None:
    cause = search_layer(experiments, run, (Kind.GRAPH,))[0] if run.decisions(Kind.GRAPH) else None
    return cause and replace(cause, stage=stage_of(run))
