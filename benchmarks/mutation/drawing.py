"""Draws faults from a seed."""

import random
from collections.abc import Callable, Collection, Hashable

from .faults import Fault

_LEVELS: tuple[Callable[[Fault], Hashable], ...] = (
    lambda fault: fault.site,
    lambda fault: fault.change.kind,
    lambda fault: fault.name,
    lambda fault: (fault.change.how, fault.change.at == "result"),
    lambda fault: fault.op,
    lambda fault: fault,
)


def draw(possible: Collection[Fault], seed: str, count: int) -> list[Fault]:
    """Returns distinct faults, of which those for a smaller count are the first.

    Each level is chosen evenly among what is left, so that neither a common op nor a change that fits any op crowds
    out the others. Half of the faults are at one use of their op, and half at every use.
    """
    draws = random.Random(seed)
    drawn: dict[Fault, None] = {}
    while len(drawn) < min(count, len(possible)):
        left = sorted(possible)
        for level in _LEVELS:
            chosen = draws.choice(list(dict.fromkeys(map(level, left))))
            left = [fault for fault in left if level(fault) == chosen]
        drawn[left[0] if draws.random() < 0.5 else left[0]._replace(signature="")] = None
    return list(drawn)
