"""Binary search, widened to several questions a round."""

from collections.abc import Callable, Iterable, Sequence

from torchblame.driver.search.answer import Narrowed


def first_true(
    holds: Callable[[Sequence[int]], Sequence[bool]],
    low: int,
    high: int,
    *,
    width: int = 1,
    guesses: Iterable[int] = (),
    narrowed: Narrowed | None = None,
) -> int:
    """Finds the least number above `low` for which `holds` is true.

    It is taken to be false at `low` and true at `high`; neither is asked. Guesses are asked first, and change
    only the number of questions.
    """
    waiting = list(guesses)
    while high - low > 1:
        if narrowed:
            narrowed(high - low)
        waiting = [n for n in dict.fromkeys(waiting) if low < n < high]
        points = sorted(waiting[:width]) or _evenly(low, high, width)
        for point, true in zip(points, holds(points), strict=True):
            if true:
                high = point
                break
            low = point
    return high


def _evenly(low: int, high: int, count: int) -> list[int]:
    count = min(count, high - low - 1)
    return [low + (high - low) * (i + 1) // (count + 1) for i in range(count)]
