"""The geometry of the plot of error for each kernel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torchblame.model.checks.kernels import KernelError

WIDTH, HEIGHT, LEFT, TOP, FLOOR = 1000, 230, 56, 26, 200
WIDEST_STEP, MOST_TICKS = 90, 6


@dataclass(frozen=True)
class Mark:
    reading: KernelError
    number: int
    x: float
    y: float


@dataclass(frozen=True)
class Plot:
    marks: list[Mark]
    ticks: list[tuple[float, str]]
    radius: float
    width: int = WIDTH
    height: int = HEIGHT
    left: int = LEFT
    floor: int = FLOOR


def plot_of(readings: Sequence[KernelError]) -> Plot | None:
    """Places the errors on a logarithmic scale, with zero on the floor, and infinity and NaN at the ceiling."""
    if not readings:
        return None
    powers = [math.log10(reading.error) for reading in readings if 0 < reading.error < math.inf] or [-7.0]
    low, high = math.floor(min(powers)) - 1, math.floor(max(powers)) + 1

    def height(power: float) -> float:
        return round(FLOOR - (FLOOR - TOP) * (power - low) / (high - low), 1)

    def level(error: float) -> float:
        return FLOOR if error <= 0 else height(math.log10(error)) if math.isfinite(error) else TOP

    step = min(WIDEST_STEP, (WIDTH - LEFT - 10) / len(readings))
    marks = [
        Mark(reading, number, round(LEFT + (number - 0.5) * step, 1), level(reading.error))
        for number, reading in enumerate(readings, 1)
    ]
    every = math.ceil((high - low) / MOST_TICKS)
    ticks = [(height(power), f"1e{power}" if power else "1") for power in range(high, low, -every)]
    return Plot(marks, [*ticks, (FLOOR, "0")], max(1.5, min(5.0, step / 2.5)))
