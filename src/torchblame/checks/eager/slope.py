"""Holds the gradients of code that draws its own random numbers against its own forward pass.

Eager cannot repeat those draws. But under one seed the outputs must move as the gradients say that they will.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torchblame.checks.eager.subject import Run

_SEEDS, _LEAST, _FACTOR = 3, 0.2, 10

Shifted = Callable[[int, dict[int, Any]], Run]
"""Makes the call under a seed, with these amounts added to its inputs."""


def contradiction(
    compiled: Shifted, eager: Shifted, incoming: dict[int, Any], wanted: Sequence[int], step: float
) -> str | None:
    """Eager shows how much of a miss comes from the method: from kinks, rounding, or a detached tensor."""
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
    run = call(seed, {})
    gradients = {
        i: g for i, g in zip(wanted, run.gradients(incoming, wanted), strict=True) if g is not None and g.any()
    }
    shifts = {i: g * (step * _size(run.inputs[i]) / _size(g)) for i, g in gradients.items()}
    up, down = (call(seed, {i: sign * shift for i, shift in shifts.items()}).results for sign in (1, -1))
    predicted = 2 * sum(_dot(gradients[i], shift) for i, shift in shifts.items())
    moved = sum(_dot(given, up[i].double() - down[i].double()) for i, given in incoming.items())
    return abs(moved - predicted) / predicted if predicted else 0.0


def _size(tensor: Any) -> float:
    return float(tensor.detach().double().square().mean().sqrt())


def _dot(one: Any, other: Any) -> float:
    return float((one.detach().double() * other.detach().double()).sum())
