"""A cost that has been found, and what it is to be held against."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from torchblame.model.speed.account import Account
from torchblame.model.speed.diagnosis import Cost

_SHARE = 0.1
_LEAST_WHILE_RUNNING, _LEAST_WHILE_COMPILING = 0.1, 1.0


@dataclass(frozen=True)
class Lead:
    cost: Cost
    matters: bool
    is_worth_trying: bool = False
    """Whether only a run with its switch can show what it costs, as when it keeps ops from being fused."""
    gives_up: bool = False
    """Whether it is a graph break that leaves a whole function to eager."""


def slows_the_steps(account: Account, seconds: float) -> bool:
    return seconds >= max(_LEAST_WHILE_RUNNING, _SHARE * account.running_seconds)


def slows_the_job(account: Account, seconds: float) -> bool:
    return seconds >= max(_LEAST_WHILE_COMPILING, _SHARE * (account.seconds - account.own_seconds))


def added_up(account: Account, leads: Iterable[Lead]) -> list[Lead]:
    """Where costs slow the steps only together, the dearest matter, up to as much as one would have to cost."""
    ranked, counted = sorted(leads, key=lambda each: -each.cost.seconds), 0.0
    if slows_the_steps(account, sum(each.cost.seconds for each in ranked)):
        for index, lead in enumerate(ranked):
            if not slows_the_steps(account, counted):
                ranked[index], counted = replace(lead, matters=True), counted + lead.cost.seconds
    return ranked
