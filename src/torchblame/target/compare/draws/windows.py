"""Finds the results that change with the random numbers, and cuts each down to a size that is cheap to study."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from torchblame.target.compare.copies.snapshots import same_bits
from torchblame.target.compare.draws.statistics import Place

_LEAST_ELEMENTS = 512

Results = Mapping[Place, Any]


@dataclass(frozen=True)
class Window:
    shape: tuple[int, ...] | None
    """The shape of the result, or None if that is random too."""
    picks: tuple[tuple[int, Any], ...] = ()
    """The indices that are kept, for each dimension that is cut."""

    @classmethod
    def over(cls, changing: Any, most: int) -> "Window":
        """Keeps at most so many elements: along each long dimension, the first and last slices that change."""
        shape, sizes, picks = tuple(changing.shape), list(changing.shape), []
        while math.prod(sizes) > most:
            sizes[sizes.index(max(sizes))] //= 2
        for dim, size in enumerate(sizes):
            if size < shape[dim]:
                live = changing.movedim(dim, 0).reshape(shape[dim], -1).any(1).nonzero()[:, 0]
                picks.append(
                    (dim, live if len(live) <= size else torch.cat([live[: size // 2], live[size // 2 - size :]]))
                )
                changing = changing.index_select(*picks[-1])
        return cls(shape, tuple(picks))

    def cut(self, result: Any) -> Any:
        """Returns a float64 copy on the CPU, of one shape whatever the result's."""
        if self.shape is None:
            values = result.cpu().double()
            size = values.new_tensor(values.numel())
            return torch.stack([size, values.mean(), values.square().mean().sqrt()])
        if result.shape != self.shape:
            result = torch.tensor(math.nan, device=result.device).expand(self.shape)
        for dim, indices in self.picks:
            result = result.index_select(dim, indices)
        return result.to("cpu", torch.float64, copy=True)


def windows_of(first: Results, others: Iterable[Results], elements: int) -> dict[Place, Window]:
    """Returns a window on each result that differs between these calls. They share the elements between them."""
    changing: dict[Place, Any] = {}
    for other in others:
        for place, one in first.items():
            if one.shape != other[place].shape:
                changing[place] = None
            elif changing.get(place, False) is not None and not same_bits(one, other[place]):
                differs = (one != other[place]) & ((one == one) | (other[place] == other[place]))
                if differs.any():
                    changing[place] = differs | changing.get(place, False)
    most = max(elements // max(len(changing), 1), _LEAST_ELEMENTS)
    return {
        place: Window(None) if mask is None else Window.over(mask, most) for place, mask in sorted(changing.items())
    }
