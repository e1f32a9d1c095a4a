"""What ran eagerly although it was meant to be compiled: for a graph break, an error, or a call that went round."""

import re
from collections import defaultdict
from collections.abc import Iterator

from torchblame.driver.investigate.speed.figures import bypasses_of, duration, eager_seconds, eager_seconds_in
from torchblame.driver.investigate.speed.lead import Lead, slows_the_steps
from torchblame.model.source import Source, distinct
from torchblame.model.speed.account import Account, Break, Compile, Function, Result
from torchblame.model.speed.diagnosis import GRAPH_BREAK, NOT_COMPILED, Basis, Cost, Switch

_TO_RESUME = 100e-6
"""The most that leaving one graph and entering the next takes, apart from guards. The rest is the program's own."""
_SETTING = re.compile(r"torch\._dynamo\.config\.\w+ ?= ?(?:True|False)")
_QUIET_LOGGING = re.compile(r"\.(debug|info), args")
_WITHOUT_KERNELS = ("eager", "aot_eager", "aot_eager_decomp_partition")
_DYNAMO = ("import torch._dynamo",)


def graph_breaks(account: Account) -> Iterator[Lead]:
    groups: defaultdict[object, list[tuple[Function, Compile]]] = defaultdict(list)
    for function in account.functions:
        for each in function.compiles:
            if each.breaks and each.result in (Result.COMPILED, Result.SKIPPED):
                groups[each.breaks[0].source[:1], each.breaks[0].reason].append((function, each))
    for group in groups.values():
        yield _break(account, group)


def _break(account: Account, group: list[tuple[Function, Compile]]) -> Lead:
    function, first = next((each for each in group if each[1].result is Result.SKIPPED), group[0])
    found, gives_up = first.breaks[0], first.result is Result.SKIPPED
    eager = eager_seconds(account, [each for _, each in group])
    resumed = [(owner, each) for owner, each in group if each.result is Result.COMPILED]
    resuming = sum(_resuming(owner, each) for owner, each in resumed)
    details = [f"Dynamo says: {found.reason}"]
    if gives_up:
        why = "it is in a loop" if "loop" in first.error else "Dynamo cannot resume there"
        details.append(f"{why}, so all of {first.name} runs eagerly, for {duration(eager)}")
    elif eager:
        details.append(f"what it calls runs eagerly, for {duration(eager)}")
    cost = Cost(
        GRAPH_BREAK,
        f"a graph break {'gives up' if gives_up else 'splits'} {first.name}",
        eager + resuming,
        found.source,
        basis=Basis.AT_MOST,
        function=function.name,
        details=tuple(details),
        edit=f"Move this line out of the {'loop, or out of the ' * ('loop' in first.error)}compiled function.",
        switch=_switch(found),
    )
    after = sum(graph.seconds for each in function.compiles if each.is_resumed for graph in each.graphs)
    before = sum(graph.seconds for _, each in resumed for graph in each.graphs)
    is_worth_trying = slows_the_steps(account, min(before, after))
    return Lead(cost, slows_the_steps(account, cost.seconds), is_worth_trying, gives_up)


def _resuming(function: Function, broken: Compile) -> float:
    """Returns what it took to go on after the break, which is at most a fair share of the time between graphs."""
    breaks = [each for each in function.compiles if each.breaks and each.result is Result.COMPILED]
    share = (function.seconds - eager_seconds_in(function, function.compiles)) / len(breaks)
    return min((broken.runs or function.calls / len(breaks)) * (_TO_RESUME + broken.guard_seconds), share)


def _switch(found: Break) -> Switch | None:
    if setting := next(filter(None, map(_SETTING.search, found.hints)), None):
        return Switch(f"set {setting[0]}", (setting[0],), _DYNAMO)
    if "Logger" in found.reason and (level := _QUIET_LOGGING.search(found.context)):
        statement = f"torch._dynamo.config.ignore_logger_methods.add(logging.Logger.{level[1]})"
        description = f"drop what compiled code logs with `{level[1]}`"
        return Switch(description, (statement,), ("import logging", *_DYNAMO))
    if "builtin print" in found.context:
        statement = "torch._dynamo.config.reorderable_logging_functions.add(print)"
        return Switch("put off `print` until the end of the graph", (statement,), _DYNAMO)
    return None


def not_compiled(account: Account) -> Iterator[Lead]:
    for function in account.functions:
        for cost in (*_bypassed(account, function), *_left_alone(account, function)):
            is_all = cost.basis is Basis.UNKNOWN and len(account.functions) == 1
            yield Lead(cost, is_all or slows_the_steps(account, cost.seconds))


def _bypassed(account: Account, function: Function) -> Iterator[Cost]:
    """Only a whole account shows that something is never called."""
    name, is_over = function.name, account.is_whole or account.was_ended
    for each in (each for each in bypasses_of(function) if each.method or is_over):
        if each.method and not each.calls_forward:
            title = f"{name}.{each.method} is not compiled"
            why = "torch.compile wraps only the module's call, and its other methods stay as they were"
            edit = f"Compile that method itself: `module.{each.method} = torch.compile(module.{each.method})`."
        elif each.method:
            title = f"{name}.{each.method} goes round the compiled module"
            why = f"torch.compile wraps only the module's call; `{each.method}` is the original's, and calls that"
            edit = f"Compile the module in place, with `module.compile()`, or compile `{each.method}` itself."
        else:
            how = "seldom" if function.calls else "never" if account.is_whole else "not yet"
            title, why = f"the compiled {name} is {how} called", "the original is called in its place"
            edit = "Call what torch.compile returns. It leaves its argument as it was."
        source = distinct([*each.source, *function.source])
        yield Cost(NOT_COMPILED, title, each.seconds, source, (), Basis.AT_MOST, name, (why,), edit)
    # Another compile might have inlined it.
    if account.is_whole and not (function.calls or account.compiles or bypasses_of(function)):
        edit = "Call what torch.compile returns. Methods of a compiled module run the original."
        title = f"the compiled {name} is never called"
        yield Cost(NOT_COMPILED, title, 0.0, function.source, (), Basis.UNKNOWN, name, (), edit)


def _left_alone(account: Account, function: Function) -> Iterator[Cost]:
    name = function.name

    def cost(title: str, seconds: float, why: str, edit: str, source: tuple[Source, ...] = function.source) -> Cost:
        return Cost(NOT_COMPILED, title, seconds, source, (), Basis.AT_MOST, name, (why,), edit)

    for each in function.compiles:
        if each.result is Result.ERROR:
            seconds, why = eager_seconds(account, [each]) + each.seconds, f"the error was suppressed: {each.error}"
            edit = "Turn suppress_errors off, and diagnose the error with `torchblame run`."
            yield cost(f"{each.name} failed to compile, and runs eagerly", seconds, why, edit, each.source)
    alike = [each for other in account.functions if other.name == name for each in other.compiles]
    related = [*alike, *(each for each in account.compiles if function.number in each.eager_samples)]
    is_explained = any(each.breaks or each.error or each.result is Result.UNFINISHED for each in related)
    if function.calls and not function.runs_graphs and function.switched_off:
        why = f"it is switched off by {function.switched_off}"
        yield cost(f"Dynamo never compiles {name}", function.seconds, why, "Take that setting away.")
    elif function.calls and not (function.runs_graphs or is_explained):
        why = "it is marked with `disable`, runs under a dispatch mode, or has no op on tensors that Dynamo can see"
        yield cost(f"Dynamo skips {name}", function.seconds, why, "Compile the part that computes with tensors.")
    for backend in dict.fromkeys(graph.backend for graph in function.graphs if graph.backend in _WITHOUT_KERNELS):
        seconds = sum(graph.seconds for graph in function.graphs if graph.backend == backend)
        why = "that backend is for debugging, and runs eager's own ops"
        yield cost(f'{name} is compiled with backend="{backend}"', seconds, why, "Leave out `backend`.")


def skipped_cuda_graphs(account: Account) -> Iterator[Lead]:
    for each in account.compiles:
        if each.skipped_cuda_graphs:
            title, why = f"{each.name} runs without CUDA graphs", tuple(each.skipped_cuda_graphs)
            yield Lead(Cost("cudagraphs", title, 0.0, each.source, (), Basis.UNKNOWN, each.name, why), matters=False)
