"""Does it need the graph caches, although they start empty?"""

from torchblame.driver.investigate.causes import corruption
from torchblame.driver.investigate.experiments import Experiments
from torchblame.driver.investigate.explanation import Cause
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.driver.search.minimise import smallest_cure
from torchblame.model.decisions.kinds import Kind, Stage
from torchblame.model.decisions.plan import Caches


def needing_caches(experiments: Experiments, run: FailingRun) -> FailingRun | None:
    if run.plan.caches is Caches.OFF or corruption.outlives_the_caches(experiments, run):
        return None
    experiments.learn("It fails only with the graph caches on.")
    return run


def guilty_cache(experiments: Experiments, run: FailingRun) -> Cause | None:
    caches = {decision.id: decision for decision in run.decisions(Kind.CACHE)}
    experiments.progress.question("Which cache?")
    ids = smallest_cure(list(caches), experiments.asker(run, run.plan.without), width=experiments.width)
    if ids is None:
        return None
    stage = Stage.AOT_AUTOGRAD if ids[0] == next(iter(caches)) else Stage.INDUCTOR
    return Cause(tuple(caches[id] for id in ids), stage, run, (run.plan.without(ids),))
