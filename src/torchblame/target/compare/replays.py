"""Holds the replay of a CUDA graph against its own kernels, launched one by one from the same random state.

This is for a graph whose twin is compared with eager in its place. The twin uses no CUDA graph.
"""

from collections.abc import Iterator
from typing import Any

import torch

from torchblame.model.checks.comparison import DifferenceKind, Judgement, NotCompared, Value
from torchblame.target.compare.copies.snapshots import is_plain, same_bits
from torchblame.target.compare.copies.wrappers import parts_of
from torchblame.target.compare.judging.distance import gap, numbers
from torchblame.target.compare.ledger import CallResult
from torchblame.target.compare.state import ComparedCall
from torchblame.target.compare.subject import Flat, Run

_RERUNS, _STEADIER = 2, 100


def compare_replay(call: ComparedCall, compiled: Flat, program: Run, values: list[Value]) -> CallResult:
    """Finds a gross difference, if the kernels are steady. Atomic additions may come in any order."""
    launched = call.run(compiled).results
    distances = [_distance(*pair) for pair in zip(program.results, launched, strict=True)]
    if (distance := max(distances, default=0.0)) <= call.precision.without_reference:
        call.subject.replays_draw_alike = True
        return []
    if not call.subject.replays_draw_alike:
        return NotCompared.RANDOM
    index = distances.index(distance)
    own = max(_distance(call.run(compiled).results[index], launched[index]) for _ in range(_RERUNS))
    judgement = Judgement.FAULT if _STEADIER * own < distance else Judgement.UNDECIDED
    detail = "the replay of its CUDA graph differs from the same kernels launched one by one"
    return [call.difference(values[index], DifferenceKind.VALUES, judgement, distance=distance, detail=detail)]


def _distance(actual: Any, expected: Any) -> float:
    gaps = [gap(numbers(a), numbers(b)) for a, b in _pairs(actual, expected) if not same_bits(a, b)]
    return max((1.0 if each.non_finite else each.relative for each in gaps), default=0.0)


def _pairs(actual: Any, expected: Any) -> Iterator[tuple[Any, Any]]:
    for one, other in zip(parts_of(actual).values(), parts_of(expected).values(), strict=True):
        if isinstance(one, torch.Tensor) and is_plain(one) and one.shape == other.shape:
            yield one, other
