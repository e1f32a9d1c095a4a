"""Compares code that draws its own random numbers with eager, by its results over many seeds."""

import math
from collections.abc import Callable
from typing import Any

import torch

from torchblame.target.compare.copies.wrappers import parts_of
from torchblame.target.compare.judging.distance import numbers, pieces, size_of

SEEDS = 14
"""Two samples of this size from one distribution lie wholly apart once in 20 million times."""

Draw = Callable[[int], list[Any]]
"""Gives the results of a call for a seed."""


def first_unlike(compiled: Draw, eager: Draw, tolerance: float) -> tuple[int, str] | None:
    """Finds a result whose mean or RMS is always above eager's or always below. Returns its index and a description."""
    mine, theirs = ([_moments(sample(seed)) for seed in range(SEEDS)] for sample in (compiled, eager))
    for index, what in theirs[0]:
        if not all((index, what) in each for each in (*mine, *theirs)):
            continue
        actual, expected = ([each[index, what] for each in runs] for runs in (mine, theirs))
        apart = max(min(actual) - max(expected), min(expected) - max(actual))
        # What does not depend on the seed is compared number by number.
        if min(expected) < max(expected) and apart > 10 * tolerance * theirs[0][index, "root mean square"]:
            ranges = [f"{min(each):.3g} to {max(each):.3g}" for each in (actual, expected)]
            return index, f"over {SEEDS} seeds its {what} is {ranges[0]} compiled, and {ranges[1]} in eager"
    return None


def _moments(results: list[Any]) -> dict[tuple[int, str], float]:
    found = {}
    for index, whole in enumerate(results):
        result = next(iter(parts_of(whole).values()), None)
        if not (isinstance(result, torch.Tensor) and result.numel()):
            continue
        values = numbers(result)
        size = size_of(values if values.is_floating_point() else values.float())
        if math.isfinite(size.peak):
            found[index, "mean"] = sum(float(x.double().sum()) for (x,) in pieces(values)) / values.numel()
            found[index, "root mean square"] = size.rms
    return found
