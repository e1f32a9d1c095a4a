"""The sums over an account: where the time went, and whether compiling paid."""

import math

from torchblame.model.speed.account import Account, Bypass, Compile, Function, GraphTimes, Phase, Result
from torchblame.model.speed.diagnosis import Payoff, Spending
from torchblame.model.speed.ratios import Ratio, ratio_of

_LEAST_SAMPLES = 5
_LARGE_GAIN, _AS_MANY_CALLS = 10, 3
_FEW_OPS, _SMALL_OP = 10, 30e-6


def duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size / 10 if unit == "s" else seconds >= size:
            return f"{seconds / size:.0f} {unit}" if seconds >= 10 * size else f"{seconds / size:.1f} {unit}"
    return "0 s"


def spending_of(function: Function) -> Spending:
    phases = {phase: sum(each.phases.get(phase, 0.0) for each in function.compiles) for phase in Phase}
    return Spending(
        function.name,
        function.source,
        function.calls or max((each.runs for each in function.compiles), default=0),
        sum(bool(each.graphs) for each in function.compiles),
        {phase: seconds for phase, seconds in phases.items() if seconds},
        sum(graph.seconds for graph in function.graphs),
        function.seconds,
        sum(each.seconds for each in bypasses_of(function)),
    )


def bypasses_of(function: Function) -> list[Bypass]:
    """Leaves out plain calls of the original, if they are few enough to be there for comparing the two."""
    in_eager = sum((_in_eager(graph) or (_LARGE_GAIN * graph.seconds,))[0] for graph in function.graphs)
    excused = _AS_MANY_CALLS * (in_eager + function.seconds)
    return [each for each in function.bypasses.values() if each.method or each.seconds > excused]


def guard_seconds(function: Function) -> float:
    return min(sum(each.guard_seconds * each.runs for each in function.compiles), function.seconds)


def eager_seconds(account: Account, compiles: list[Compile]) -> float:
    """Returns the time that ran eagerly because of these compiles, in the calls of whichever function."""
    return sum(eager_seconds_in(function, compiles) for function in account.functions)


def eager_seconds_in(function: Function, compiles: list[Compile]) -> float:
    samples = sum(each.eager_samples.get(function.number, 0) for each in compiles)
    if samples < _LEAST_SAMPLES:
        return 0.0
    return (function.seconds - guard_seconds(function)) * samples / function.samples


def understates_eager(account: Account) -> bool:
    """Whether eager may really be much slower than was measured.

    A traced graph lacks the Python of its modules, which takes as long as a small op. Some graphs are not timed at all.
    """
    graphs = [graph for function in account.functions for graph in function.graphs]
    doubtful = [each for each in graphs if not each.forward.pairs or _is_of_small_ops(each)]
    return sum(each.seconds for each in doubtful) > sum(each.seconds for each in graphs) / 10


def _is_of_small_ops(graph: GraphTimes) -> bool:
    return graph.ops > _FEW_OPS and min(eager for eager, _ in graph.forward.pairs) < _SMALL_OP * graph.ops


def is_whole(function: Function) -> bool:
    """Whether all of it was compiled, so that a call's time outside graphs is Dynamo's own."""
    return bool(function.graphs) and all(
        each.result is Result.COMPILED and not each.breaks for each in function.compiles
    )


def _in_eager(graph: GraphTimes) -> tuple[float, float, float] | None:
    """Returns the seconds that eager would have taken for the graph's runs, and the least and the most."""
    if not (forward := ratio_of(graph.forward.pairs)):
        return None
    backward = ratio_of(graph.backward.pairs) or forward
    ahead, back = graph.forward.seconds, graph.backward.seconds
    return (
        ahead * forward.value + back * backward.value,
        ahead * forward.low + back * backward.low,
        ahead * forward.high + back * backward.high,
    )


def payoff_of(account: Account) -> Payoff | None:
    """Returns None unless most of the time in graphs was also measured in eager. The rest counts as no faster."""
    graphs = [graph for function in account.functions for graph in function.graphs]
    measured = {id(graph): bounds for graph in graphs if (bounds := _in_eager(graph))}
    in_graphs, unmeasured = sum(g.seconds for g in graphs), sum(g.seconds for g in graphs if id(g) not in measured)
    if not measured or unmeasured > in_graphs / 2:
        return None
    between = sum(function.seconds for function in account.functions)
    dynamos = sum(each.seconds if is_whole(each) else guard_seconds(each) for each in account.functions)
    taken = in_graphs + between
    eager, least, most = (sum(each) + unmeasured + between - dynamos for each in zip(*measured.values(), strict=True))
    calls = max(spending_of(function).calls for function in account.functions)
    break_even = math.ceil(calls * account.compile_seconds / (eager - taken)) if least > taken else None
    return Payoff(Ratio(eager / taken, least / taken, most / taken), eager - taken, calls, break_even)
