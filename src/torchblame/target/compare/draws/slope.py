"""Checks the gradients of code that draws its own random numbers by finite differences.

Eager cannot repeat those draws. But under one seed the outputs must move as the gradients say that they will.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torchblame.model.checks.comparison import NotCompared
from torchblame.target.compare.judging.distance import numbers, pieces, size_of
from torchblame.target.compare.subject import Run

_SEEDS, _LEAST, _FACTOR, _FINER = 2, 0.2, 10, 10

Shifted = Callable[[int, dict[int, tuple[Any, float]]], Run]
"""Makes the call under a seed, with these multiples of these tensors added to its inputs."""


def contradiction(
    compiled: Shifted, eager: Shifted, incoming: dict[int, Any], wanted: Sequence[int], step: float
) -> str | NotCompared | None:
    """Describes how the compiled gradients miss, if by far more than eager's, which show the method's own error.

    Returns None if they fit, and a reason if the method is too coarse to tell.
    """
    for size in (step, step / _FINER, step / _FINER**2):  # A step along all the weights of a deep model is soon curved.
        first = _miss(compiled, 0, incoming, wanted, size)
        if first <= _LEAST:
            return None
        if _FACTOR * _miss(eager, 0, incoming, wanted, size) < first:
            return _confirmed(compiled, eager, incoming, wanted, size)
    return NotCompared.NO_SLOPE


def _confirmed(
    compiled: Shifted, eager: Shifted, incoming: dict[int, Any], wanted: Sequence[int], step: float
) -> str | NotCompared | None:
    mine = []
    for seed in range(1, 1 + _SEEDS):
        mine.append(_miss(compiled, seed, incoming, wanted, step))
        if mine[-1] <= _LEAST:
            return None
    theirs = [_miss(eager, seed, incoming, wanted, step) for seed in range(1, 1 + _SEEDS)]
    if not all(_FACTOR * miss < own for miss in theirs for own in mine):
        return NotCompared.NO_SLOPE
    return f"a step along the gradients misses its prediction by {min(mine):.0%} compiled, {max(theirs):.1%} in eager"


def _miss(call: Shifted, seed: int, incoming: dict[int, Any], wanted: Sequence[int], step: float) -> float:
    """Returns the relative error with which the gradients predict the effect of a step along them."""
    run = call(seed, {})
    given = zip(wanted, run.gradients(incoming, wanted), strict=True)
    dense = ((i, g.to_dense()) for i, g in given if g is not None and _can_step(run.inputs[i]))
    gradients = {i: g for i, g in dense if g.any()}
    factors = {i: step * size_of(numbers(run.inputs[i])).rms / size_of(numbers(g)).rms for i, g in gradients.items()}
    del run

    def reached(sign: int) -> float:
        results = call(seed, {i: (gradients[i], sign * factor) for i, factor in factors.items()}).results
        return sum(_dot(given, results[i]) for i, given in incoming.items())

    predicted = 2 * sum(factor * _dot(gradients[i], gradients[i]) for i, factor in factors.items())
    return abs(reached(1) - reached(-1) - predicted) / predicted if predicted else 0.0


def _can_step(tensor: Any) -> bool:
    """Whether each element has memory of its own, which those of an expanded tensor do not."""
    return all(stride or size < 2 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _dot(one: Any, other: Any) -> float:
    return sum(float((a.double() * b.double()).sum()) for a, b in pieces(numbers(one), numbers(other)))
