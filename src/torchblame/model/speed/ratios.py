"""How many times as long one thing takes as another, from timings that were taken in pairs."""

import math
import statistics
from collections.abc import Iterable

from msgspec import Struct

Pair = tuple[float, float]
LEAST_PAIRS = 3
_TICK = 1e-9


class Ratio(Struct, frozen=True):
    """A median, and an interval that holds the true median with 95% confidence. With under six pairs it is less."""

    value: float
    low: float
    high: float

    @property
    def spread(self) -> float:
        return self.high / self.low

    @property
    def inverse(self) -> "Ratio":
        return Ratio(1 / self.value, 1 / self.high, 1 / self.low)

    def __str__(self) -> str:
        return f"{_figure(self.value)} ({_figure(self.low)} to {_figure(self.high)})"


def ratio_of(pairs: Iterable[Pair]) -> Ratio | None:
    """Returns the first's time over the second's. The interval is the sign test's, so a stall moves it little."""
    ratios = sorted(max(first, _TICK) / max(second, _TICK) for first, second in pairs)
    if (count := len(ratios)) < LEAST_PAIRS:
        return None
    outside, chance = 0, 1 + count
    while chance <= 2**count // 40:
        outside += 1
        chance += math.comb(count, outside + 1)
    return Ratio(statistics.median(ratios), ratios[outside], ratios[-1 - outside])


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 10 else f"{value:.1f}" if value >= 2 else f"{value:.2f}"
