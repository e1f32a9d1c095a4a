"""Compiled code that is itself slow: a kernel, or the way in past the guards."""

from collections.abc import Iterator

from torchblame.driver.investigate.speed.figures import duration, guard_seconds, is_whole, understates_eager
from torchblame.driver.investigate.speed.lead import Lead, slows_the_steps
from torchblame.model.decisions.decision import lasting_id, titled
from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.settings import settings_in
from torchblame.model.speed.account import Account, GraphTimes, SlowDecision
from torchblame.model.speed.diagnosis import Cost, Payoff, Switch


def slow_decisions(account: Account) -> Iterator[Lead]:
    for graph in (graph for function in account.functions for graph in function.graphs):
        for found in graph.slow:
            cost = _cost(graph, found)
            yield Lead(cost, slows_the_steps(account, cost.seconds))


def _cost(graph: GraphTimes, found: SlowDecision) -> Cost:
    decision = found.decision
    times = f"{duration(found.kernel_seconds)} a call, and eager's ops for it {duration(found.eager_seconds)}"
    if settings := settings_in(found.off):
        setting = settings[0]
        switch = Switch(
            f"set {setting.name} to {setting.value!r}", (setting.statement,), ("import torch._inductor.config",)
        )
        title = f"{decision.ops[0]} is slow without {setting}"
    else:
        title = f"the {titled(decision.kind, decision.name)} makes a slow kernel"
        action = (
            f"leave {decision.name} to its eager kernel" if decision.kind is not Kind.FUSION else "do not fuse them"
        )
        switch = Switch(action, off=tuple(dict.fromkeys(map(lasting_id, found.off))))
    return Cost(
        decision.kind.value,
        title,
        graph.seconds * (1 - 1 / found.gain.value),
        decision.source,
        decision.ops,
        function=graph.name,
        details=(f"{found.kernel} takes {times}",),
        switch=switch,
        tried=f"the graph is {found.gain} times as fast, and agrees with eager",
        is_cured=True,
    )


def doubts(account: Account) -> Iterator[str]:
    """Yields a sentence for each switch that would matter if its gain were real."""
    for graph in (graph for function in account.functions for graph in function.graphs):
        for found in graph.doubts:
            if slows_the_steps(account, (cost := _cost(graph, found)).seconds):
                yield f"Perhaps {cost.name}: without it {graph.name} was {found.gain} times as fast."


def guards(account: Account, payoff: Payoff | None) -> Iterator[Lead]:
    """Yields what Dynamo takes on each call. It matters where it is a large part of calls that gain little."""
    for function in filter(is_whole, account.functions):
        in_graphs = sum(graph.seconds for graph in function.graphs)
        if function.calls and function.seconds > in_graphs / 4:
            each, checks = function.seconds / function.calls, guard_seconds(function) / function.calls
            cost = Cost(
                Kind.GUARDS.value,
                f"checking the guards of {function.name}, and getting to its graph",
                function.seconds,
                function.source,
                function=function.name,
                details=(f"that takes {duration(each)} a call, of which the guards themselves {duration(checks)}",),
                edit="Compile a larger piece, which is called less often.",
            )
            gains_little = payoff is not None and payoff.speed.high < 1.1 and not understates_eager(account)
            yield Lead(cost, gains_little and slows_the_steps(account, cost.seconds))
