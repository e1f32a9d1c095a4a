"""Makes compiled functions run eagerly, since the ops inside a generated kernel cannot be seen."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch

from torchblame.model.source import Owner, live_frames, owner
from torchblame.target.patching import wrapped

_TORCH = os.path.dirname(torch.__file__)
_DYNAMO = os.path.join(_TORCH, "_dynamo", "")
# torch.cond, flex_attention and their kin call Dynamo to collect what their bodies close over, even in eager.
_NEED_DYNAMO = (os.path.join(_TORCH, "_higher_order_ops", ""), os.path.join(_TORCH, "nn", "attention", ""))
_LONGEST_CHAIN = 16


@contextmanager
def compiling_only(is_checking_backend: Callable[[object], bool]) -> Iterator[None]:
    """Runs compiled functions eagerly, except under backends that check their graphs and torch's own uses."""

    def choose(original: Callable[[Any], Any], callback: Any) -> Any:
        if callback and (_called_by_torch() or any(map(keeps_compiling, islice(_layers(callback), _LONGEST_CHAIN)))):
            return callback
        return original(callback)

    def keeps_compiling(layer: object) -> bool:
        return is_checking_backend(layer) or getattr(layer, "_export", False) is True

    with (
        torch.compiler.set_stance("force_eager"),
        wrapped("torch._dynamo.eval_frame:_callback_from_stance", choose, takes=("callback",)),
    ):
        yield


def _called_by_torch() -> bool:
    callers = (file for file, _ in live_frames() if owner(file) is not Owner.TORCHBLAME)
    return next((file for file in callers if not file.startswith(_DYNAMO)), "").startswith(_NEED_DYNAMO)


def _layers(callback: Any) -> Iterator[object]:
    """Yields Dynamo's callback, and each thing that it wraps, down to the backend."""
    while callback is not None:
        yield callback
        callback = getattr(callback, "_torchdynamo_orig_backend", None) or getattr(callback, "compiler_fn", None)
