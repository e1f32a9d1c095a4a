"""Checks the gradients of code that draws its own random numbers by finite differences.

Eager cannot repeat those draws. But under one seed the outputs must move as the gradients say that they will.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torchblame.target.compare.judging.distance import pieces, size_of
from torchblame.target.compare.subject import Run

_SEEDS, _LEAST, _FACTOR = 3, 0.2, 10

Shifted = Callable[[int, dict[int, tuple[Any, float]]], Run]
"""Makes the call under a seed, with these multiples of these tensors added to its inputs."""


def contradiction(
    compiled: Shifted, eager: Shifted, incoming: dict[int, Any], wanted: Sequence[int], step: float
) -> str | None:
    """Describes how the compiled gradients miss, if by far more than eager's, which show the method's own error."""
    mine = []
    for seed in range(_SEEDS):
        mine.append(_miss(compiled, seed, incoming, wanted, step))
        if not mine[-1] > _LEAST:
            return None
    theirs = [_miss(eager, seed, incoming, wanted, step) for seed in range(_SEEDS)]
    if not all(_FACTOR * miss < min(mine) for miss in theirs):
        return None
    return f"a step along the gradients misses its prediction by {min(mine):.0%} compiled, {max(theirs):.1%} in eager"


def _miss(call: Shifted, seed: int, incoming: dict[int, Any], wanted: Sequence[int], step: float) -> float:
    """Returns the relative error with which the gradients predict the effect of a step along them."""
    run = call(seed, {})
    gradients = {
        i: g for i, g in zip(wanted, run.gradients(incoming, wanted), strict=True) if g is not None and g.any()
    }
    factors = {i: step * size_of(run.inputs[i].detach()).rms / size_of(g).rms for i, g in gradients.items()}
    del run

    def reached(sign: int) -> float:
        results = call(seed, {i: (gradients[i], sign * factor) for i, factor in factors.items()}).results
        return sum(_dot(given, results[i]) for i, given in incoming.items())

    predicted = 2 * sum(factor * _dot(gradients[i], gradients[i]) for i, factor in factors.items())
    return abs(reached(1) - reached(-1) - predicted) / predicted if predicted else 0.0


def _dot(one: Any, other: Any) -> float:
    return sum(float((a.double() * b.double()).sum()) for a, b in pieces(one.detach(), other.detach()))
