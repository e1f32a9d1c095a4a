"""First compiles that took longer than they need have, or that the job does not earn back."""

from collections.abc import Iterator

from torchblame.driver.investigate.speed.figures import duration, understates_eager
from torchblame.driver.investigate.speed.lead import Lead, slows_the_job
from torchblame.driver.investigate.speed.recompiles import LONG, MANY
from torchblame.model.source import distinct
from torchblame.model.speed.account import Account, Compile, GraphTimes, Phase, Repetition, Result
from torchblame.model.speed.diagnosis import COMPILE_TIME, Basis, Cost, Payoff

_FAR_TOO_SHORT = 5
"""A job is too short to compile if it would have to run this many times as long."""


def long_compiles(account: Account, payoff: Payoff | None) -> Iterator[Lead]:
    """Yields those that have a reason. None matters in a job that earns all its compiling back."""
    is_earned_back = payoff is not None and payoff.saved > account.compile_seconds
    for each in account.compiles:
        again = [other for other in account.compiles if other.guard and other.frame == each.frame]
        # A cure shortens the recompiles too. Where they are many, it is they that need one.
        seconds = each.seconds + (sum(other.seconds for other in again) if len(again) < MANY else 0.0)
        costs = [_repeated(each, graph, found, seconds) for graph in each.graphs for found in graph.repetitions[:1]]
        firsts = costs if each.guard is None else []
        for cost in [*firsts, *_uncached(account, each), *_unfinished(account, each, costs)]:
            # The part of a job that was seen says nothing about how long it would have gone on.
            may_yet_pay = account.was_ended and each.result is not Result.UNFINISHED and cost.seconds < LONG
            yield Lead(cost, not (is_earned_back or may_yet_pay) and slows_the_job(account, cost.seconds))


def _repeated(noted: Compile, graph: GraphTimes, found: Repetition, seconds: float) -> Cost:
    share = found.ops * (1 - 1 / found.times) / sum(each.ops for each in noted.graphs)
    if found.block:
        title = f"{found.block} is compiled {found.times} times over, inside {graph.name}"
        edit = f"Compile each {found.block} by itself, with `block.compile()`, and not the whole. They share one graph."
    else:
        title = f"a loop in {graph.name} is unrolled {found.times} times"
        edit = "Compile the loop's body as a function of its own, and call that from the loop."
    size = f"{found.ops:,} of the graph's {graph.ops:,} ops come from there"
    source, details = distinct([*found.source, *noted.source]), (size, _phases(noted))
    return Cost(COMPILE_TIME, title, seconds * share, source, (), Basis.ESTIMATED, graph.name, details, edit)


def _uncached(account: Account, noted: Compile) -> Iterator[Cost]:
    """Yields one cost for all the compiles of a function, with the first."""
    alike = [each for each in account.compiles if each.uncached and each.frame == noted.frame]
    if alike and alike[0] is noted:
        cached = Phase.AUTOGRAD, Phase.INDUCTOR, Phase.TUNING
        seconds = sum(each.phases.get(phase, 0.0) for each in alike for phase in cached)
        title, details = (
            f"{noted.title} cannot be cached",
            (noted.uncached, "so every start of the job compiles it anew"),
        )
        edit = "Take away what keeps it out of the cache."
        yield Cost(COMPILE_TIME, title, seconds, noted.source, (), Basis.AT_MOST, noted.name, details, edit)


def _unfinished(account: Account, noted: Compile, reasons: list[Cost]) -> Iterator[Cost]:
    if noted.result is Result.UNFINISHED and account.was_ended and not reasons and noted.guard is None:
        title, edit = f"{noted.name} was still being compiled", "Compile smaller pieces, or give it a larger --budget."
        yield Cost(
            COMPILE_TIME, title, noted.seconds, noted.source, (), Basis.MEASURED, noted.name, (_phases(noted),), edit
        )


def not_worth_it(account: Account, payoff: Payoff | None) -> Cost | None:
    """Returns the dearest compile if nothing is wrong with it, but that the job is too short or gains nothing."""
    seconds = sum(each.seconds for each in account.compiles)
    if payoff is None or account.was_ended or understates_eager(account) or not slows_the_job(account, seconds):
        return None
    if payoff.speed.high > 1.05 and payoff.saved * _FAR_TOO_SHORT > seconds:
        return None
    if payoff.break_even:
        why, edit = "the job is too short to earn it back", "Run it eagerly, or keep Inductor's cache between runs."
    elif 0.9 <= payoff.speed.high < 1.2:  # Slower calls than that have a cause, which has not been found.
        why, edit = (
            "its calls are no faster than eager's",
            "Run it eagerly: it has little that fusing kernels speeds up.",
        )
    else:
        return None
    dearest = max(account.compiles, key=lambda each: each.seconds)
    title, details = f"compiling {dearest.title} does not pay", (why, _phases(dearest))
    return Cost(COMPILE_TIME, title, seconds, dearest.source, (), Basis.MEASURED, dearest.name, details, edit)


def _phases(noted: Compile) -> str:
    phases = sorted(((seconds, phase) for phase, seconds in noted.phases.items() if seconds >= 0.05), reverse=True)
    cache = "it was in the cache" if noted.cache_hits else "it was not in the cache"
    return f"{cache}: " + ", ".join(f"{phase.value} {duration(seconds)}" for seconds, phase in phases)
