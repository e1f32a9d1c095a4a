"""How close to a threshold or a tie an operand must be for rounding to decide the side."""

from typing import Any

import torch

from torchblame.target.compare.trials.nudging import epsilon
from torchblame.target.compare.trials.typical import typical

_FEW_DIGITS = 4
"""An error of at most this many epsilons in every element shows that nothing has cancelled."""


def margin_of(exact: list[Any], rounded: list[Any]) -> Any:
    """Returns how far another order of rounding may move each element of the first operand against the others.

    That goes by how far eager's rounding moved them. An element that eager got exactly, such as an input, a constant
    or the bound of a clamp, has no margin: `>=` compiled as `>` is still a fault.
    """
    margin = torch.zeros((), dtype=torch.float64, device=exact[0].device)
    for wide, narrow in zip(exact, rounded, strict=False):
        if wide.is_floating_point() and wide.shape == narrow.shape and wide.numel():
            reach = _reach(wide, narrow)
            margin = margin + (reach if _expands(reach.shape, exact[0].shape) else reach.max())
    return margin


def _reach(wide: Any, narrow: Any) -> Any:
    size, error = (x.abs().nan_to_num(0, 0) for x in (wide, wide - narrow.to(wide.dtype)))
    inexact, digit = error > 0, epsilon(narrow.dtype) * size
    if not inexact.any():
        return error.new_zeros(())
    if bool((error <= _FEW_DIGITS * digit).all()):
        worst = (error / digit).nan_to_num(0, 0).max()
        return (2 * worst + 1) * digit * inexact
    # An error within the last digit of a huge element, such as a masked one, says nothing about the others.
    telling = inexact & ((error > digit) | (digit < error[error > digit].max()))
    return (12 * typical(error * telling, telling) + 4 * error + 2 * digit) * inexact


def _expands(shape: Any, to: Any) -> bool:
    return len(shape) <= len(to) and all(size in (1, full) for size, full in zip(shape[::-1], to[::-1], strict=False))
