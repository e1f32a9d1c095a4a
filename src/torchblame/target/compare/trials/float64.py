"""Runs a graph in float64 whatever it casts to: plainly, or with close calls flipped.

Autocast leaves float64 tensors alone, so it needs no handling of its own.
"""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from torchblame.target.compare.copies.chunks import chunks
from torchblame.target.compare.copies.snapshots import is_plain, memory_of
from torchblame.target.compare.copies.wrappers import widened
from torchblame.target.compare.reference.interception import Interceptor, Site
from torchblame.target.compare.trials.accuracy import Accuracy, accuracy_of, is_seeded, leaves_uninitialised
from torchblame.target.compare.trials.bounds import spare_the_gpu
from torchblame.target.compare.trials.economies import need_host_memory
from torchblame.target.compare.trials.jumps import Jump, jump_of
from torchblame.target.compare.trials.margins import margin_of
from torchblame.target.compare.trials.recording import Recording, kind_of_draw
from torchblame.target.compare.trials.ties import FirmTies


class Float64(Interceptor):
    """Runs in float32 instead, or on the CPU, if that is the recording's economy."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording = recording
        self._floats, self._device = recording.economy.floats, recording.economy.device

    def _widen(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            value = value.to(self._device) if self._device else value
            return value if value.dtype is self._widen(value.dtype) else value.to(self._widen(value.dtype))
        if isinstance(value, torch.device):
            return self._device or value
        return widened(value, self._floats) if isinstance(value, torch.dtype) else value

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        spare_the_gpu(op, args, kwargs)
        if op is torch.ops.aten.view.dtype and args[0].dtype is not self._widen(args[1]):
            raise TypeError("the bits of a float have no counterpart in float64")
        if self._device and not op.is_view:
            need_host_memory(2 * sum(x.nbytes for x in tree_leaves(args) if isinstance(x, torch.Tensor)))
        wide_args, wide_kwargs = tree_map(self._widen, (args, kwargs))
        if op.is_view:
            return op(args[0], *wide_args[1:], **wide_kwargs)
        if op._schema.is_mutable and isinstance(args[0], torch.Tensor) and wide_args[0] is not args[0]:
            raise TypeError(f"{op} writes to a tensor that is not in float64")
        if is_seeded(op):
            result = self.recording.repeat(op, self.site(kind_of_draw(op, args, kwargs)), wide_args, wide_kwargs)
        elif jump := jump_of(op, wide_args, wide_kwargs):
            result = self.decide(self.site(op), jump)
        else:
            result = op(*wide_args, **wide_kwargs)
        result = tree_map(self._widen, result)
        if leaves_uninitialised(op):
            return result.fill_(0)
        if self.recording.operands and op.namespace == "aten" and accuracy_of(op) is not Accuracy.EXACT:
            for tensor in tree_leaves(result):
                _mark_inexact(tensor)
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
        rounded = self.recording.operands.get(site, [])
        if self._floats is torch.float32 and rounded and _is_as_wide(jump.operands[0], rounded[0]):
            raise ArithmeticError("float32 cannot show which of its own comparisons are close calls")
        self.recording.margins[site] = margin_of(jump.operands, rounded)
        return jump.run()


def _is_as_wide(operand: Any, rounded: Any) -> bool:
    """Whether nothing narrow went into this operand, so that widening has changed nothing."""
    return bool(operand.is_floating_point() and operand.dtype is rounded.dtype and torch.equal(operand, rounded))


def _mark_inexact(tensor: Any) -> None:
    """Moves the values that float32 cannot hold by about 1e-12 of their size.

    Otherwise `x / (x / 127)` may come to 127 here by luck, and pass for an exact value.
    """
    is_wide = isinstance(tensor, torch.Tensor) and is_plain(tensor) and tensor.dtype is torch.float64
    if is_wide and memory_of(tensor) and 0 not in tensor.stride() and not tensor.is_neg():
        for (piece,) in chunks(tensor):
            piece.sub_((piece - piece.float()).nan_to_num_(0, 0, 0), alpha=2.0**-16)


class FlippedCloseCalls(Float64):
    """Runs in float64, and pushes each comparison, rounding or ranking that was a close call to one side."""

    def __init__(self, recording: Recording, direction: int, seed: int = 0) -> None:
        """`direction` is 1 or -1 for all elements, or 0 to push each by a random part of its margin."""
        super().__init__(recording)
        self.direction, self.generator = direction, torch.Generator().manual_seed(seed)
        self.cascades = False
        """Whether a flip moved the operand of a later jump further than rounding does."""
        self.ties = FirmTies()

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = super().run(op, args, kwargs)
        return self.ties.follow(op, args, kwargs, result) if self.recording.ranks else result

    def decide(self, site: Site, jump: Jump) -> Any:
        margin, first = self.recording.margins[site], jump.operands[0]
        known = self.recording.operands.get(site, [None])[0]
        if not self.cascades and known is not None and known.shape == first.shape and first.is_floating_point():
            self.cascades = bool((((first - known).abs() > margin) & (margin > 0)).any())
        if self.direction:
            return jump.rule(jump, margin, torch.full_like(margin, self.direction))
        chance = torch.rand(first.shape, generator=self.generator, dtype=torch.float64, device="cpu")
        return jump.rule(jump, margin, 2 * chance.to(first.device, self._floats) - 1)
