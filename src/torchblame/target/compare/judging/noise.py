"""Remembers how noisy each value of a graph is, so that it need not be judged at every call."""

from torchblame.model.checks.comparison import Value
from torchblame.target.compare.judging.distance import Gap

_HEADROOM = 2.5
_SMALL = 0.1


class UsualNoise:
    def __init__(self) -> None:
        self._usual: dict[Value, Gap] = {}
        self._last: dict[Value, tuple[int, Gap]] = {}

    def covers(self, value: Value, gap: Gap) -> bool:
        """Whether the gap is usual. That of a value that is mostly noise must be so in absolute terms too."""
        usual = self._usual.get(value, Gap(0.0, 0.0))
        if usual.relative >= _SMALL and gap.absolute > _HEADROOM * usual.absolute:
            return False
        # These come from a few elements, and vary more.
        few = gap.excess <= 2 * _HEADROOM * usual.excess and gap.spoiled <= 2 * _HEADROOM * usual.spoiled
        return few and gap.relative <= _HEADROOM * usual.relative

    def expect(self, value: Value, gap: Gap) -> None:
        """Notes rounding that comes with the dtype or the formula, and so with every call."""
        usual = self._usual.get(value, gap)
        absolute, relative = max(usual.absolute, gap.absolute), max(usual.relative, gap.relative)
        excess, spoiled = max(usual.excess, gap.excess), max(usual.spoiled, gap.spoiled)
        self._usual[value] = Gap(absolute, relative, excess=excess, spoiled=spoiled)

    def observe(self, value: Value, gap: Gap, turn: int) -> None:
        """Notes rounding that may be an accident of these inputs. It counts if it comes on two turns running."""
        then, last = self._last.get(value, (None, gap))
        self._last[value] = turn, gap
        if then == turn - 1 and gap.relative < _SMALL:
            self.expect(value, min(gap, last, key=lambda each: each.relative))
