"""Goes through large tensors piece by piece, so that temporaries stay small."""

from collections.abc import Iterator
from typing import Any

CHUNK = 1 << 18
"""The most elements in one chunk."""


def chunks(*tensors: Any) -> Iterator[tuple[Any, ...]]:
    """Yields matching views of tensors of one shape, which between them cover each element once."""
    first = tensors[0]
    if first.numel() <= CHUNK:
        yield tensors
        return
    dim = max((dim for dim, size in enumerate(first.shape) if size > 1), key=first.stride)
    step = max(CHUNK * first.shape[dim] // first.numel(), 1)
    for start in range(0, first.shape[dim], step):
        yield from chunks(*(tensor.narrow(dim, start, min(step, first.shape[dim] - start)) for tensor in tensors))
