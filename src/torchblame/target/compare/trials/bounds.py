"""Checks indices before a trial uses them on a GPU.

A trial moves numbers across `floor` and the like, so an index may end up out of range. On the CPU that raises. On a GPU
it is a device-side assert, after which the job's process is of no more use.
"""

from collections.abc import Iterator
from typing import Any

import torch

from torchblame.target.compare.reference.interception import argument, base_name

_ALONG_A_DIMENSION = ("gather", "scatter", "scatter_add", "scatter_reduce", "index_select", "index_add", "index_copy")
_BY_A_LIST = ("index", "index_put", "_index_put_impl", "_unsafe_index", "_unsafe_index_put")


def spare_the_gpu(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if args and getattr(args[0], "is_cuda", False) and op.namespace == "aten":
        check_indices(op, args, kwargs)


def check_indices(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raises IndexError if the op would reach outside its tensor."""
    for index, least, size in _indices(op, args, kwargs):
        if index.numel() and not least <= int(index.min()) <= int(index.max()) < size:
            raise IndexError(f"an index of {op} is out of range")


def _indices(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[tuple[Any, int, int]]:
    name, table = base_name(op), args[0]
    if name in _ALONG_A_DIMENSION:
        yield argument(op, args, kwargs, "index"), 0, table.size(args[1]) if table.dim() else 1
    elif name == "embedding":
        yield args[1], 0, len(table)
    elif name in ("take", "put"):
        yield args[1], -table.numel(), table.numel()
    elif name in _BY_A_LIST:
        dimension = 0
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield index, -table.size(dimension), table.size(dimension)
            dimension += index.dim() if is_mask else 1
