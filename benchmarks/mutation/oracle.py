"""Says how far a mutant's results have moved, in units of eager's own error. It uses nothing of torchblame's.

Each output, gradient and input (as the call left it) is taken alone, under two norms: the largest element, and the
root mean square.

- Eager's error is its distance from a plain float64 run of the same program on the same inputs. It counts as at least
  one rounding: half the dtype's epsilon times the norm of the float64 result. Integers have no rounding.
- The mutant's is its distance from float64, or from the unmodified compile if that is less. So what the unmodified
  compile does too is never put down to the fault.
- A NaN or an infinity that the other side lacks is infinitely far from it.

The size of a change is the largest ratio of the two, over tensors and norms.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

THRESHOLD = 10.0
Results = dict[str, Tensor]


@dataclass(frozen=True)
class References:
    exact: Results
    eager: Results
    unmodified: Results


def sizes(mutant: Results, references: References) -> dict[str, float]:
    """Returns the size of the change in each result."""
    return {
        name: _size(mutant.get(name), exact, references.eager[name], references.unmodified[name])
        for name, exact in references.exact.items()
    }


def _size(mutant: Tensor | None, exact: Tensor, eager: Tensor, unmodified: Tensor) -> float:
    if mutant is None or mutant.shape != eager.shape or mutant.dtype != eager.dtype:
        return math.inf
    rounding = torch.finfo(eager.dtype).eps / 2 if eager.is_floating_point() else 0.0
    scale = exact.double().nan_to_num(0.0, 0.0, 0.0)
    ratios = [0.0]
    for norm in (lambda x: x.abs().max().item(), lambda x: x.square().mean().sqrt().item()):
        own = max(norm(_difference(eager, exact)), rounding * norm(scale))
        moved = min(norm(_difference(mutant, exact)), norm(_difference(mutant, unmodified)))
        if moved and own < math.inf:
            ratios.append(moved / own if own else math.inf)
    return max(ratios)


def _difference(one: Tensor, other: Tensor) -> Tensor:
    one, other = one.double(), other.double()
    is_same = (one == other) | (one.isnan() & other.isnan())
    return torch.where(is_same, 0.0, (one - other).nan_to_num(math.inf, math.inf, math.inf))
