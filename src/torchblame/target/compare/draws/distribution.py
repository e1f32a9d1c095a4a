"""Decides by ranks whether compiled code draws as eager does, assuming nothing about the distribution.

A few trials pick suspects among any number of statistics. Only new trials convict, so the chance of a false alarm does
not grow with that number: for a graph it is at most MOST_SUSPECTS times that of MOST_LOSSES or fewer in a fair rank-sum
test, which is under 3 in a billion.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median

from torchblame.target.compare.draws.statistics import Statistic, Trial

MOST_SUSPECTS = 8
TRIALS, MOST_LOSSES = 24, 25
"""Each compiled trial is held against each of eager's, and may fail to lie beyond it in so many of the pairs."""
_FIRST_TRIALS, _FIRST_LOSSES = 5, 1
_FLOAT64_TRIALS, _FLOAT64_LOSSES = 6, 6
_SEED = 0x5EED_0000
"""Far from the seeds that the program made its inputs with."""
PILOT_SEED = _SEED + 1000
"""It and those after it are used by no test."""

Sampler = Callable[[int], Trial]
"""Makes a trial from a seed."""


@dataclass
class Deviation:
    """A statistic that may lie to one side of eager's, and its values so far."""

    statistic: Statistic
    sign: int
    mine: list[float] = field(default_factory=list)
    theirs: list[float] = field(default_factory=list)

    def losses(self, others: Sequence[float]) -> int:
        return sum(not self.sign * (a - b) > self.statistic.margin(a, b) for a in self.mine for b in others)

    @property
    def clarity(self) -> float:
        """How far the two sides lie apart, for how much they scatter."""
        a, b = median(self.mine), median(self.theirs)
        scatter = sum(max(each) - min(each) for each in (self.mine, self.theirs)) + self.statistic.margin(a, b)
        return abs(a - b) / (abs(a - b) + scatter)

    def __str__(self) -> str:
        a, b = median(self.mine), median(self.theirs)
        digits = next((n for n in range(2, 16) if f"{a:.{n}g}" != f"{b:.{n}g}"), 16) + 1
        return f"over many calls, {self.statistic.name} is {a:.{digits}g} compiled, and {b:.{digits}g} in eager"


def deviations(statistics: Sequence[Statistic], compiled: Sampler, eager: Sampler) -> list[Deviation]:
    """Returns the statistics that are proven to lie beyond eager's by more than their margin, the clearest first."""
    found = [Deviation(each.statistic, each.sign) for each in _suspects(statistics, compiled, eager)]
    for number in range(TRIALS):
        if not found:
            break
        seed = _SEED + _FIRST_TRIALS + 2 * number
        mine, theirs = compiled(seed), eager(seed + 1)
        for each in found:
            each.mine.append(each.statistic.of(mine))
            each.theirs.append(each.statistic.of(theirs))
        found = [each for each in found if each.losses(each.theirs) <= MOST_LOSSES]
    return found


def _suspects(statistics: Sequence[Statistic], compiled: Sampler, eager: Sampler) -> list[Deviation]:
    found = [Deviation(statistic, sign) for statistic in statistics for sign in (1, -1)]
    for seed in range(_SEED, _SEED + _FIRST_TRIALS):
        if not found:
            break
        mine, theirs = compiled(seed), eager(seed)
        values = {each: (each.of(mine), each.of(theirs)) for each in {each.statistic for each in found}}
        for each in found:
            each.mine.append(values[each.statistic][0])
            each.theirs.append(values[each.statistic][1])
        found = [each for each in found if each.losses(each.theirs) <= _FIRST_LOSSES]
    return sorted(found, key=lambda each: -each.clarity)[:MOST_SUSPECTS]


def beyond_rounding(found: Sequence[Deviation], float64: Sampler) -> list[Deviation]:
    """Returns those that lie to the same side of float64 runs too, in results that really vary there.

    Compiled code may draw and add with more bits than eager, and a result may vary only through its rounding errors.
    """
    trials = [float64(_SEED - 1 - number) for number in range(_FLOAT64_TRIALS)]
    return [
        each
        for each in found
        if each.losses([each.statistic.of(trial) for trial in trials]) <= _FLOAT64_LOSSES
        and all(any(trial[place].varies_as_usual for trial in trials) for place in each.statistic.places)
    ]
