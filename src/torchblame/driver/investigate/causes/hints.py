"""Which suspects to try first. A hint only orders the probes, and convicts nobody."""

from collections.abc import Iterable, Sequence

from torchblame.driver.investigate.experiments import Experiments
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.model.checks.kernels import KernelError
from torchblame.model.decisions.decision import Decision
from torchblame.model.decisions.kinds import Kind, Trait, kinds_with
from torchblame.model.source import Source


def is_pointed_at(experiments: Experiments, run: FailingRun, decision: Decision) -> bool:
    """Whether the compiler died in this very decision, or it went into the kernel that is wrong on right inputs."""
    if run.failure.compiling:
        return decision.id == run.outcome.last_decision
    return experiments.divergence is not None and decision.id in experiments.divergence.lowerings


def likely(run: FailingRun, suspects: Sequence[Decision]) -> set[str]:
    """Returns the decision in which the compiler died, or else all those that changed something."""
    if run.failure.compiling and suspects:
        died_here = any(decision.id == run.outcome.last_decision for decision in suspects)
        if died_here or suspects[-1].kind.has(Trait.ENCLOSES):
            return {suspects[-1].id}
    return {decision.id for decision in suspects if decision.ops}


def behind(kernel: KernelError | None, suspects: Iterable[Decision]) -> set[str]:
    """Returns the decisions that went into a kernel: its lowerings, and what was done to the loops on its lines."""
    if kernel is None:
        return set()
    loops, lines = kinds_with(Trait.SHAPES_LOOPS), set(kernel.sources)
    return {d.id for d in suspects if d.id in kernel.lowerings or (d.kind in loops and not lines.isdisjoint(d.source))}


def about_main_op(ops: Sequence[str], lines: Sequence[Source], suspects: Iterable[Decision]) -> str | None:
    """Returns the id of the decision that has the same first op and first line as this loop or kernel."""
    return next((d.id for d in suspects if (d.ops[:1], d.source[:1]) == (ops[:1], lines[:1])), None)


def foreign(suspects: Iterable[Decision]) -> str | None:
    """Returns the first that is not torch's own, and that changed something."""
    return next((decision.id for decision in suspects if decision.is_foreign and decision.ops), None)


def loop_of(kernel: KernelError | None, suspects: Iterable[Decision]) -> str | None:
    """Returns the vectorization of the very loop whose result is wrong."""
    loops = (decision for decision in suspects if decision.kind is Kind.VECTORIZATION)
    return about_main_op(kernel.ops, kernel.sources, loops) if kernel else None
