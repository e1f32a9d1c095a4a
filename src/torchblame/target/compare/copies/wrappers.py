"""Takes wrapper subclasses and sparse tensors apart, and builds them again from other parts.

No op runs on the wrapper itself: it may support hardly any, and on a DTensor any op may communicate.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_map_only

from torchblame.debug_log import swallowed

_INDICES = {
    torch.sparse_csr: ("crow_indices", "col_indices"),
    torch.sparse_bsr: ("crow_indices", "col_indices"),
    torch.sparse_csc: ("ccol_indices", "row_indices"),
    torch.sparse_bsc: ("ccol_indices", "row_indices"),
}
_CACHED_LENGTHS = ("_min_seqlen_tensor", "_max_seqlen_tensor")

Build = Callable[[list[Any], bool], Any]
"""Makes a tensor with no history from parts, which are in float64 if the flag is set. It holds no tensor."""


def widened(dtype: Any, floats: Any = torch.float64) -> Any:
    if floats is not torch.float64:
        return floats if dtype.is_floating_point and dtype.itemsize < floats.itemsize else dtype
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else dtype


def is_wrapper(value: Any) -> bool:
    return bool(is_traceable_wrapper_subclass(value))


def is_sparse(tensor: Any) -> bool:
    return not is_wrapper(tensor) and (tensor.layout is torch.sparse_coo or tensor.layout in _INDICES)


def type_name(value: Any) -> str:
    """Returns the name for a value that cannot be handled, such as `DTensor` or `quantized Tensor`."""
    name = type(value).__name__
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return name
    kinds = {
        "nested": value.is_nested,
        "quantized": value.is_quantized,
        "meta": value.is_meta,
        "functorch": torch._C._functorch.is_functorch_wrapped_tensor(value),
        str(value.layout).removeprefix("torch.").lstrip("_"): value.layout is not torch.strided,
    }
    return " ".join([*(kind for kind, holds in kinds.items() if holds), name])


def awaited(value: Any) -> Any:
    """Waits for an AsyncCollectiveTensor and returns its result. Any other value is returned as it is."""
    module = sys.modules.get("torch.distributed._functional_collectives")
    if module is None or not isinstance(value, module.AsyncCollectiveTensor):
        return value
    if not value.completed:
        torch.ops._c10d_functional.wait_tensor(value.elem.detach())
    return value.elem


def take_apart(tensor: Any) -> tuple[dict[str, Any], Build] | None:
    """Returns the inner tensors by name, and a function that assembles such a tensor. None if it has none."""
    if is_wrapper(tensor):
        awaited(tensor)
        return _wrapper_apart(tensor)
    return _sparse_apart(tensor.detach()) if is_sparse(tensor) else None


def _wrapper_apart(tensor: Any) -> tuple[dict[str, Any], Build]:
    names, context = tensor.__tensor_flatten__()
    held = {name: getattr(tensor, name) for name in names}
    inner = {name: each for name, each in held.items() if isinstance(each, torch.Tensor)}
    others = {name: each for name, each in held.items() if name not in inner}
    kind, order, shape, strides = type(tensor), list(inner), tensor.shape, tensor.stride()

    def build(parts: list[Any], wide: bool) -> Any:
        noted = tree_map_only(torch.dtype, widened, context) if wide else context
        made = kind.__tensor_unflatten__(others | dict(zip(order, parts, strict=True)), noted, shape, strides)
        return made.requires_grad_(False)

    return inner, build


def _sparse_apart(tensor: Any) -> tuple[dict[str, Any], Build]:
    layout, shape = tensor.layout, tensor.shape
    coalesced = layout is torch.sparse_coo and tensor.is_coalesced()
    names = ("_indices", "_values") if layout is torch.sparse_coo else (*_INDICES[layout], "values")

    def build(parts: list[Any], wide: bool) -> Any:
        if layout is torch.sparse_coo:
            return torch.sparse_coo_tensor(*parts, shape, is_coalesced=coalesced, check_invariants=False)
        return torch.sparse_compressed_tensor(
            *parts, shape, layout=layout, device=parts[0].device, check_invariants=False
        )

    return {name: getattr(tensor, name)() for name in names}, build


def parts_of(value: Any) -> dict[str, Any]:
    """Returns the innermost tensors of a wrapper by their path. Any other value is its own part, at ''."""
    if not is_wrapper(value := awaited(value)):
        return {"": value}
    inner, _ = _wrapper_apart(value)
    return {
        f".{name}{path}": part
        for name, each in inner.items()
        if not (value.is_nested and name in _CACHED_LENGTHS)
        for path, part in parts_of(each).items()
    }


def map_parts(function: Callable[[str, Any], Any], tensor: Any, *, wide: bool = False, path: str = "") -> Any:
    """Returns a detached tensor like this one, made of what the function returns for each path and part."""
    if not is_wrapper(tensor := awaited(tensor)):
        made = function(path, tensor.detach())
        set_ragged_size(made, ragged_size(tensor))
        return made
    inner, build = _wrapper_apart(tensor)
    return build([map_parts(function, each, wide=wide, path=f"{path}.{name}") for name, each in inner.items()], wide)


def arranged_alike(one: Any, other: Any) -> bool:
    """Whether equal values would have equal parts. Not so for a DTensor that is replicated and one that is partial."""
    one, other = awaited(one), awaited(other)
    if not (is_wrapper(one) or is_wrapper(other)):
        return True
    if type(one) is not type(other) or parts_of(one).keys() != parts_of(other).keys():
        return False
    if one.is_nested:
        return bool(one._ragged_idx == other._ragged_idx)
    if hasattr(one, "placements"):
        alike = one.placements == other.placements
    else:
        try:
            alike = bool(one.__tensor_flatten__()[1] == other.__tensor_flatten__()[1])
        except Exception:  # A context may hold anything.
            swallowed("comparing the contexts of two subclasses")
            return False
    return alike and all(arranged_alike(each, getattr(other, name)) for name, each in _wrapper_apart(one)[0].items())


def is_redistributed(gradient: Any, result: Any) -> bool:
    """Whether compiled code moves this gradient between ranks before it starts, which eager does not."""
    if not (hasattr(gradient, "placements") and hasattr(result, "placements")):
        return False
    pairs = zip(gradient.placements, result.placements, strict=True)
    return not all(given.is_replicate() if own.is_partial() else given == own for given, own in pairs)


def gradient_for(result: Any, gradient: Any) -> Any:
    """Copies a gradient so that autograd accepts it for this result, which may be float64 or have its own offsets."""
    if not is_wrapper(gradient := awaited(gradient)):
        return gradient.to(result.device, result.dtype, copy=True)
    wide = result.dtype is not gradient.dtype
    if result.is_nested:
        values = gradient._values.detach().to(result.dtype, copy=True)
        return map_parts(lambda path, part: values if path == "._values" else part, result)
    return map_parts(
        lambda _, part: part.to(widened(part.dtype) if wide else part.dtype, copy=True), gradient, wide=wide
    )


def ragged_size(offsets: Any) -> Any:
    """Returns the nested int that jagged tensors over these offsets share, or None."""
    module = sys.modules.get("torch.nested._internal.nested_tensor")
    return module._tensor_symint_registry.get(offsets) if module and not offsets.is_floating_point() else None


def set_ragged_size(offsets: Any, size: Any) -> None:
    if size is not None:
        sys.modules["torch.nested._internal.nested_tensor"]._tensor_symint_registry[offsets] = size
