"""Ranks the costs, and says whether compiling paid."""

from collections.abc import Iterator, Sequence

from torchblame.driver.investigate.speed import compiling, kernels, recompiles, uncompiled
from torchblame.driver.investigate.speed.figures import duration, payoff_of, spending_of, understates_eager
from torchblame.driver.investigate.speed.lead import Lead, added_up, slows_the_steps
from torchblame.model.diagnosis import Verdict
from torchblame.model.speed.account import Account, Result
from torchblame.model.speed.diagnosis import Cost, Payoff, SpeedDiagnosis

_QUIETER = "Run it again when the machine has less else to do."


def leads_in(account: Account) -> list[Lead]:
    payoff = payoff_of(account)
    return [
        *recompiles.recompiles(account),
        *recompiles.recordings(account),
        *added_up(account, uncompiled.graph_breaks(account)),
        *added_up(account, uncompiled.not_compiled(account)),
        *uncompiled.skipped_cuda_graphs(account),
        *compiling.long_compiles(account, payoff),
        *kernels.slow_decisions(account),
        *kernels.guards(account, payoff),
    ]


def concluded(account: Account, leads: Sequence[Lead]) -> SpeedDiagnosis:
    payoff, doubts = payoff_of(account), list(kernels.doubts(account))
    culprits, minor = (_ranked([each.cost for each in leads if each.matters is wanted]) for wanted in (True, False))
    if not (culprits or doubts) and (too_dear := compiling.not_worth_it(account, payoff)):
        culprits = (too_dear,)
    verdict, advice = Verdict.SLOW if culprits else Verdict.HEALTHY, list[str]()
    if not culprits and (advice := _why_unsure(account, payoff, doubts)):
        verdict = Verdict.INCONCLUSIVE
    return SpeedDiagnosis(
        verdict=verdict,
        summary=_summary(account, payoff) + (_unchecked(account) if verdict is Verdict.HEALTHY else ""),
        culprits=culprits,
        minor=minor,
        payoff=payoff,
        spending=tuple(map(spending_of, account.functions)),
        job_seconds=account.seconds - account.own_seconds,
        advice=tuple(advice),
        notes=tuple(dict.fromkeys([*doubts, *_gaps(account), *account.notes])),
    )


def _ranked(costs: list[Cost]) -> tuple[Cost, ...]:
    return tuple(sorted(costs, key=lambda cost: -cost.seconds))


def _why_unsure(account: Account, payoff: Payoff | None, doubts: Sequence[str]) -> list[str]:
    """Returns what to try if a job with no culprit cannot be called healthy."""
    if payoff is None:
        if any(graph.unmeasured for function in account.functions for graph in function.graphs):
            return ["Time the job yourself with TORCH_COMPILE_DISABLE=1, since its graphs could not be run in eager."]
        return ["Let the job make at least ten calls of each compiled function, in the process that compiled it."]
    if doubts or (payoff.speed.low <= 1 and payoff.speed.spread > 1.5):
        return [_QUIETER]
    if not payoff.break_even and understates_eager(account):
        return ["Time the job yourself with TORCH_COMPILE_DISABLE=1. Its Python may cost eager more than was measured."]
    if payoff.speed.high < 0.9:
        return ["Run it eagerly, or look at its kernels with `torchblame trace`. No switch was seen to speed them up."]
    return []


def _summary(account: Account, payoff: Payoff | None) -> str:
    took = f"compiling took {duration(account.compile_seconds)}"
    if any(each.result is Result.UNFINISHED for each in account.compiles) and payoff is None:
        return f"compiling had taken {duration(account.compile_seconds)} when the job was ended"
    if not any(function.graphs for function in account.functions):
        return "nothing was compiled"
    if payoff is None:
        return f"{took}; no graph ran often enough, or could be run again, to be timed beside eager"
    speed = payoff.speed
    if payoff.break_even:
        calls = f"{payoff.break_even:,} calls, and the job made {payoff.calls:,}"
        return f"compiled calls are {speed} times as fast as eager; {took} and is earned back after {calls}"
    if speed.high < 1:
        return f"compiled calls take {speed.inverse} times as long as eager; {took} and is never earned back"
    return f"compiled calls cannot be told from eager, at {speed} of its speed; {took}"


def _unchecked(account: Account) -> str:
    graphs = [graph for function in account.functions for graph in function.graphs]
    if any(graph.unmeasured for graph in graphs):
        return "; not every graph was timed in eager"
    if any(graph.unexamined and slows_the_steps(account, graph.seconds) for graph in graphs):
        return "; not every kernel was examined"
    return ""


def _gaps(account: Account) -> Iterator[str]:
    for graph in (graph for function in account.functions for graph in function.graphs):
        if graph.unmeasured:
            yield f"A graph of {graph.name} was not timed in eager, because {graph.unmeasured}."
        elif graph.unexamined and slows_the_steps(account, graph.seconds):
            yield f"The kernels of {graph.name} were not all examined, because {graph.unexamined}."
    if account.rank is not None and account.ranks != 1:
        yield f"The times are those of rank {account.rank}."
