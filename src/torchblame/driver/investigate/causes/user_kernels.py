"""Is it what Inductor does with a Triton kernel of the user's?

These switches change no other kernel and no buffer, so a cure by one says more than a cure by any layer.
"""

from torchblame.driver.investigate.causes.layers import search_layer
from torchblame.driver.investigate.experiments import Experiments
from torchblame.driver.investigate.explanation import Cause
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.driver.search.answer import Answer
from torchblame.model.decisions.kinds import Kind


def guilty_kernel(experiments: Experiments, run: FailingRun) -> Cause | None:
    if not run.decisions(Kind.TRITON_KERNEL):
        return None
    experiments.progress.question("Is it how Inductor launches a Triton kernel of yours?")
    if experiments.answer(run, run.plan.only([Kind.TRITON_KERNEL])) is not Answer.PASSES:
        return None
    return search_layer(experiments, run, (Kind.TRITON_KERNEL,))[0]
