"""A cost that has been found, and what it is to be held against."""

from dataclasses import dataclass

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


def slows_the_steps(account: Account, seconds: float) -> bool:
    return seconds >= max(_LEAST_WHILE_RUNNING, _SHARE * account.running_seconds)


def slows_the_job(account: Account, seconds: float) -> bool:
    return seconds >= max(_LEAST_WHILE_COMPILING, _SHARE * (account.seconds - account.own_seconds))
