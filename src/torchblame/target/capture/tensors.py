"""Tensors as the inputs of a program: what to store, and how to get the same layout and sharing back."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from msgspec.structs import replace

from torchblame.model.programs.program import Input, TensorForm
from torchblame.target.capture.spelling import UnspellableError
from torchblame.target.compare.copies.snapshots import memory_of

_ALIGNMENT = 64


def as_inputs(tensors: Mapping[str, Any], stored: dict[str, Any], *, whole_storage: bool = False) -> Iterator[Input]:
    """Yields an input for each tensor, after the one whose memory it shares. Adds what must be saved to `stored`."""
    groups: dict[object, dict[str, Any]] = {}
    for name, tensor in tensors.items():
        memory = memory_of(tensor)
        groups.setdefault(memory[0] if memory else name, {})[name] = tensor
    for group in groups.values():
        yield from _sharing(group, stored, whole_storage)


def _sharing(group: dict[str, Any], stored: dict[str, Any], whole_storage: bool) -> Iterator[Input]:
    first, tensor = next(iter(group.items()))
    if tensor._is_zerotensor():
        text = f"torch._efficientzerotensor({tuple(tensor.shape)}, dtype={tensor.dtype}, device={str(tensor.device)!r})"
        yield replace(_described(first, tensor), text=text)
        return
    if not tensor.numel():
        stored[first] = tensor.detach()
        yield _described(first, tensor)
        return
    if len({each.dtype for each in group.values()}) > 1:
        raise UnspellableError("inputs that read one block of memory as different dtypes")
    spans = [memory for each in group.values() if (memory := memory_of(each))]
    low, high = min(span[1] for span in spans), max(span[2] for span in spans)
    low, high = (0, tensor.untyped_storage().nbytes()) if whole_storage else (low - low % _ALIGNMENT, high)
    start, length = low // tensor.element_size(), (high - low) // tensor.element_size()
    flat = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(
        tensor.untyped_storage(), start, (length,), (1,)
    )
    flat = flat if flat.nbytes == flat.untyped_storage().nbytes() else flat.clone()
    inputs = {name: _described(name, each, start) for name, each in group.items()}
    owner = next((name for name, each in group.items() if _fills(each, start, length)), None)
    if owner is None:
        computed = any(each.computed for each in inputs.values())
        base = replace(_described(f"{first}_memory", flat), requires_grad=computed, computed=computed)
    else:
        base, flat = inputs.pop(owner), flat.as_strided(group[owner].shape, group[owner].stride())
    stored[base.name] = flat
    yield base
    yield from (replace(each, base=base.name, computed=False) for each in inputs.values())


def _fills(tensor: Any, start: int, length: int) -> bool:
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    dense = tensor.numel() == length and tensor.permute(order).is_contiguous()
    return bool(dense and tensor.storage_offset() == start and not (tensor.is_conj() or tensor.is_neg()))


def _described(name: str, tensor: Any, start: int = 0) -> Input:
    offset = max(tensor.storage_offset() - start, 0)
    return Input(
        name,
        form=TensorForm(str(tensor.dtype), tuple(tensor.shape), tensor.stride(), offset, str(tensor.device)),
        conjugate=tensor.is_conj(),
        negative=tensor.is_neg(),
        requires_grad=tensor.requires_grad,
        computed=not tensor.is_leaf,
    )
