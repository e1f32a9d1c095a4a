"""Compiles that were made again, grouped by the variable that changed."""

from collections import defaultdict
from collections.abc import Iterator

from torchblame.driver.investigate.speed.figures import duration, eager_seconds
from torchblame.driver.investigate.speed.lead import Lead, slows_the_job, slows_the_steps
from torchblame.model.source import Source, distinct
from torchblame.model.speed.account import Account, Compile, FailedGuard, Phase, Result
from torchblame.model.speed.diagnosis import RECOMPILE, Basis, Cost, Switch

MANY = 3
"""Fewer recompiles are how Dynamo is meant to work: one for a size that turns out to vary, and one for evaluation."""
LONG = 60.0
_MOST_VALUES, _FEW_RECORDINGS = 6, 4
_ANEW = FailedGuard("", "")


def recompiles(account: Account) -> Iterator[Lead]:
    groups: defaultdict[tuple[object, str], list[Compile]] = defaultdict(list)
    seen: set[tuple[str, tuple[Source, ...]]] = set()
    for each in account.compiles:
        if each.guard or (each.frame in seen and each.graphs and not each.is_resumed):
            groups[each.frame, (each.guard or _ANEW).variable].append(each)
        seen.add(each.frame)
    for group in groups.values():
        yield _lead(account, group)


def _lead(account: Account, compiles: list[Compile]) -> Lead:
    guards = [each.guard or _ANEW for each in compiles]
    guard, first = guards[-1], compiles[0]
    name = first.title
    limit = next((each.error for each in compiles if each.result is Result.OVER_LIMIT), "")
    made = sum(each.result is not Result.OVER_LIMIT for each in compiles)
    compiling, eager = sum(each.seconds for each in compiles), eager_seconds(account, compiles)
    per_layer = guard.variable.startswith("self") and len({each.receiver for each in compiles}) == len(compiles) > 1
    details = [f"{made} more compiles took {duration(compiling)}" if made != 1 else "it was compiled once more"]
    if values := list(dict.fromkeys(value for each in guards for value in each.values)):
        shown = ", ".join(values[:_MOST_VALUES]) + (" and more" if len(values) > _MOST_VALUES else "")
        details.append(f"{'the size' if guard.is_size else guard.variable} was {shown}")
    elif guard.check and guard.check != guard.variable:
        details.append(f"the guard that failed: {guard.check}")
    if limit:
        details.append(f"it then hit the {limit}, and the other calls ran eagerly, for {duration(eager)}")
    cost = Cost(
        RECOMPILE,
        _title(name, guard, per_layer=per_layer),
        compiling + eager,
        distinct([*guard.source, *first.source]),
        basis=Basis.AT_MOST if eager > compiling else Basis.MEASURED,
        function=name,
        details=tuple(details),
        edit=_edit(guard, per_layer=per_layer),
        switch=_switch(guard),
    )
    # Several variables may each cause a few recompiles of one function.
    again = [each for each in account.compiles if each.frame == first.frame and each.guard and each.graphs]
    in_all = sum(each.seconds for each in again) if len(again) >= MANY else 0.0
    is_unusual = made >= MANY or bool(limit) or compiling > LONG
    is_dear = is_unusual and (slows_the_job(account, compiling) or slows_the_steps(account, eager))
    return Lead(cost, is_dear or slows_the_job(account, in_all))


def _title(name: str, guard: FailedGuard, *, per_layer: bool) -> str:
    if guard is _ANEW:
        return f"{name} is compiled anew, although no guard failed"
    if per_layer:
        return f"{guard.variable} differs, so {name} is compiled for each module that runs it"
    return f"{'the size of ' if guard.is_size else ''}{guard.variable} changes, so {name} is compiled again"


def _edit(guard: FailedGuard, *, per_layer: bool) -> str:
    if guard is _ANEW:
        return "Compile it once and keep the result. torch.compiler.reset(), or generating its code again, loses that."
    if guard.is_size:
        return f"Pad {guard.variable} to a few sizes, or call torch._dynamo.mark_dynamic on it before the first call."
    if per_layer:
        return f"Keep {guard.variable} out of the compiled code, or hold it in a buffer, so that all share one graph."
    if guard.values:
        return f"Hold {guard.variable} in a tensor, or keep its use outside the compiled function."
    return f"Keep {guard.variable} the same from call to call."


def _switch(guard: FailedGuard) -> Switch | None:
    if not guard.dynamic_source:
        return None
    what = f"the sizes of {guard.variable}" if guard.is_size else guard.variable
    return Switch(
        f"treat {what} as dynamic", (f"torch.compiler.config.dynamic_sources += {f',{guard.dynamic_source}'!r}",)
    )


def recordings(account: Account) -> Iterator[Lead]:
    """Yields the CUDA graphs that were recorded again and again."""
    for each in account.compiles:
        if (count := max((graph.recordings for graph in each.graphs), default=0)) > _FEW_RECORDINGS:
            seconds = each.phases.get(Phase.RECORDING, 0.0)
            cost = Cost(
                "cudagraphs",
                f"the CUDA graph of {each.name} is recorded {count} times",
                seconds,
                each.source,
                function=each.name,
                details=("each new size, and each parameter or buffer that has moved in memory, needs a recording",),
                edit="Pad the inputs to a few sizes, and change parameters and buffers in place.",
            )
            yield Lead(cost, slows_the_job(account, seconds))
