"""Adds noise like rounding to a backend's results, to see whether the script's own check tolerates it."""

from typing import Any

import torch

from torchblame.target.compare.copies.snapshots import is_plain, memory_of, version_of
from torchblame.target.compare.reference.ambient import never_traced
from torchblame.target.compare.reference.cuda_graphs import is_capturing
from torchblame.target.compare.subject import leaves_of
from torchblame.target.compare.trials.nudging import Nudged
from torchblame.target.decisions.switchboard import Backend

_STRENGTH = 4
"""Times the usual nudge. If one close call fell the other way in compiled code, several must here."""


def jittered(backend: Backend, size: float) -> Backend:
    """Adds noise of this relative size to floats. Integers and masks change where nudging the ops inside flips them."""
    generator = torch.Generator().manual_seed(0)

    @never_traced
    def noisy(tensor: Any) -> Any:
        if is_capturing():
            return tensor
        peak = tensor.detach().abs().nan_to_num(0, 0).max()
        noise = torch.rand(tensor.shape, generator=generator, device="cpu").to(tensor.device) * 2 - 1
        return tensor + (noise * size * peak).to(tensor.dtype)

    def compile_graph(gm: Any, example_inputs: list[Any]) -> Any:
        compiled = backend(gm, example_inputs)

        def run(*args: Any) -> Any:
            if is_capturing():
                return compiled(*args)
            versions = [(tensor, version_of(tensor)) for tensor in filter(_can_be_rounded, args)]
            with Nudged(0, strength=_STRENGTH):
                result = compiled(*args)
            written = [tensor for tensor, version in versions if version_of(tensor) != version]
            borrowed = {_storage(tensor) for tensor, _ in versions}
            made = [tensor for tensor in filter(_can_be_rounded, leaves_of(result)) if _storage(tensor) not in borrowed]
            for tensor in (*written, *made):
                tensor.data.copy_(noisy(tensor.data))
                if tensor.grad_fn is not None:
                    tensor.register_hook(never_traced(lambda grad: None if grad is None else noisy(grad)))
            return result

        return run

    return compile_graph


def _can_be_rounded(value: Any) -> bool:
    is_float = isinstance(value, torch.Tensor) and is_plain(value) and value.is_floating_point()
    return is_float and value.element_size() > 1 and memory_of(value) is not None and 0 not in value.stride()


def _storage(tensor: Any) -> int | None:
    memory = memory_of(tensor)
    return memory[0] if memory else None
