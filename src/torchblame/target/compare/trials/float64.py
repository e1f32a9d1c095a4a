"""Runs a graph in float64 whatever it casts to: plainly, with rounding errors put back, or with close calls flipped.

Autocast leaves float64 tensors alone, so it needs no handling of its own.
"""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from torchblame.target.compare.copies.chunks import CHUNK, chunks
from torchblame.target.compare.copies.snapshots import is_plain
from torchblame.target.compare.copies.wrappers import widened
from torchblame.target.compare.reference.interception import Interceptor, Site, base_name
from torchblame.target.compare.trials.jumps import Jump, jump_of, margin_of
from torchblame.target.compare.trials.recording import Recording, is_seeded

_UNINITIALISED = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
_MANTISSA = 53


def _widen(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value if value.dtype is widened(value.dtype) else value.to(widened(value.dtype))
    return widened(value) if isinstance(value, torch.dtype) else value


class Float64(Interceptor):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording = recording

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op is torch.ops.aten.view.dtype and args[0].dtype is not widened(args[1]):
            raise TypeError("the bits of a float have no counterpart in float64")
        wide_args, wide_kwargs = tree_map(_widen, (args, kwargs))
        if op.is_view:
            return op(args[0], *wide_args[1:], **wide_kwargs)
        if op._schema.is_mutable and isinstance(args[0], torch.Tensor) and wide_args[0] is not args[0]:
            raise TypeError(f"{op} writes to a tensor that is not in float64")
        if is_seeded(op):
            result = self.recording.repeat(self.site(op), wide_args, wide_kwargs)
        elif jump := jump_of(op, wide_args, wide_kwargs):
            result = self.decide(self.site(op), jump)
        else:
            result = op(*wide_args, **wide_kwargs)
        result = tree_map(_widen, result)
        if base_name(op) in _UNINITIALISED:
            return self.initialise(result)
        self.perturb(result)
        return result

    def enter_wrapper(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Widens the dtype arguments of an op on a wrapper subclass, whose dtype must match that of its parts."""
        dtypes = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.dtype)]
        if op is torch.ops.aten.view.dtype or all(dtype is widened(dtype) for dtype in dtypes):
            return NotImplemented
        args, kwargs = tree_map_only(torch.dtype, widened, (args, kwargs))
        with self:
            return op(*args, **kwargs)

    def decide(self, site: Site, jump: Jump) -> Any:
        self.recording.margins[site] = margin_of(jump.operands, self.recording.operands.pop(site, []))
        return jump.run()

    def initialise(self, tensor: Any) -> Any:
        return tensor.fill_(0)

    def perturb(self, result: Any) -> None:
        """Lets a subclass change an op's result in place."""


class FlippedCloseCalls(Float64):
    """Runs in float64, and pushes each comparison, rounding or ranking that was a close call to one side."""

    def __init__(self, recording: Recording, direction: int) -> None:
        super().__init__(recording)
        self.direction = direction

    def decide(self, site: Site, jump: Jump) -> Any:
        return jump.rule(jump, self.recording.margins[site], self.direction)


class Rounding(Float64):
    """Rounds every result up or down at random to `bits` bits, which shows what rounding can do to the outputs."""

    def __init__(self, recording: Recording, bits: int, seed: int) -> None:
        super().__init__(recording)
        self.step, self.seed = 1 << (_MANTISSA - bits), seed
        self.generators: dict[Any, Any] = {}

    def decide(self, site: Site, jump: Jump) -> Any:
        return jump.run()

    def initialise(self, tensor: Any) -> Any:
        """Fills with other values than the plain run does, so that whatever reads uninitialised memory differs."""
        return tensor.fill_(torch.nan if tensor.is_floating_point() or tensor.is_complex() else 1)

    def perturb(self, result: Any) -> None:
        for tensor in tree_leaves(result):
            if not isinstance(tensor, torch.Tensor) or not is_plain(tensor) or tensor._is_zerotensor():
                continue
            if tensor.is_complex() and not tensor.is_conj():
                self._round(torch.view_as_real(tensor))
            elif tensor.is_floating_point() and 0 not in tensor.stride() and not tensor.is_neg():
                self._round(tensor)

    def _round(self, tensor: Any) -> None:
        """Adds random low bits, and then clears those bits. That leaves zeros and infinities as they are."""
        if tensor.device not in self.generators:
            self.generators[tensor.device] = torch.Generator(tensor.device).manual_seed(self.seed)
        size, generator = min(tensor.numel(), CHUNK), self.generators[tensor.device]
        chance = torch.randint(self.step, (size,), generator=generator, device=tensor.device)
        for (bits,) in chunks(tensor.view(torch.int64)):
            bits.add_(chance[: bits.numel()].view(bits.shape)).bitwise_and_(-self.step)
