"""The size that is typical of an element's surroundings."""

from typing import Any

import torch

_ENOUGH = 8
"""Fewer elements than this say nothing about what is typical."""


def has_slices(tensor: Any) -> bool:
    """Whether `typical` can tell one row, column or channel of the tensor from another."""
    return bool(_slicing(tensor))


def typical(sizes: Any, live: Any) -> Any:
    """Returns for each element the least average of `sizes` over a slice that it lies in, such as its row or column.

    So a column of small numbers is not measured by large ones beside it. Only the elements in the mask `live` count.
    Square roots are averaged, which keeps a few large values from raising the figure for all.
    """
    roots, counted = sizes.sqrt(), live.to(sizes.dtype)
    least = None
    for others in _slicing(sizes) or [list(range(sizes.dim()))]:
        average = roots.sum(others, keepdim=True) / counted.sum(others, keepdim=True).clamp_(min=1)
        least = average.square_() if least is None else torch.minimum(least, average.square_())
    return least


def _slicing(tensor: Any) -> list[list[int]]:
    """Returns, for each dimension with large enough slices, all the other dimensions."""
    dims = range(tensor.dim())
    sliced = [dim for dim in dims if 1 < tensor.shape[dim] <= tensor.numel() // _ENOUGH]
    return [[other for other in dims if other != dim] for dim in sliced]
