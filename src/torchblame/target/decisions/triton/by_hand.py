"""What generated code calls to launch a user's kernel as eager does. It may come from the cache in a later run."""

import functools
import gc
import hashlib
from collections.abc import Sequence
from typing import Any

import torch

from torchblame.target.higher_order.launches import WRAPPING, is_kernel, layers_of
from torchblame.target.patching import resolve

_noted: dict[tuple[str, int], Any] = {}


def noted(function: Any) -> str:
    """Returns the arguments with which `kernel` finds this Triton function again."""
    key = _fingerprint(function), resolve(f"{WRAPPING}:kernel_side_table").add_kernel(function)
    _noted[key] = function
    return ", ".join(map(repr, key))


def kernel(fingerprint: str, index: int) -> Any:
    return _noted.get((fingerprint, index)) or _living(fingerprint)


def dtype(name: str) -> Any:
    return resolve("triton.language:dtype")(name)


def restrided(tensor: Any, strides: Sequence[int]) -> Any:
    """Returns a copy with these strides."""
    copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    copy_into(copy, tensor)
    return copy


def copy_into(target: Any, source: Any) -> None:
    """Copies the values, also into a tensor that was expanded."""
    once = tuple(slice(None) if stride else slice(1) for stride in target.stride())
    target[once].copy_(source[once])


def _fingerprint(function: Any) -> str:
    digest = hashlib.sha256(f"{function.fn.__module__} {function.src}".encode()).hexdigest()
    return f"{function.fn.__qualname__}#{digest[:8]}"


@functools.cache
def _living(fingerprint: str) -> Any:
    """Searches the process for the function, since a graph from the cache has not been through the hooks."""
    functions = {id(inner): inner for each in gc.get_objects() if is_kernel(each) for inner in layers_of(each)[-1:]}
    found = [each for each in functions.values() if hasattr(each, "src") and _fingerprint(each) == fingerprint]
    if len({each.cache_key for each in found}) != 1:
        raise RuntimeError(
            f"torchblame: a cached graph launches the Triton kernel {fingerprint.partition('#')[0]}, and this process "
            f"has {len(found)} with that source. Set TORCHINDUCTOR_FX_GRAPH_CACHE=0 to use the workaround."
        )
    return found[0]
