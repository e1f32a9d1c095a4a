"""Ops whose result jumps when an operand moves by one rounding error, and how to make them fall the other way."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from torchblame.target.compare.reference.interception import argument, base_name

_STEPS = (
    *("gt", "ge", "lt", "le", "sign", "sgn", "signbit", "heaviside", "threshold", "hardshrink"),
    *("floor", "ceil", "round", "trunc", "frac", "remainder", "fmod", "floor_divide"),
    *("bucketize", "searchsorted", "histc", "atan2"),
    *("fake_quantize_per_tensor_affine_cachemask", "fake_quantize_per_channel_affine_cachemask"),
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams",
)
_KINKS = (
    *("threshold_backward", "leaky_relu_backward", "hardtanh_backward", "hardsigmoid_backward", "hardswish_backward"),
    *("hardshrink_backward", "softshrink_backward", "elu_backward", "_prelu_kernel_backward"),
    *("multi_margin_loss_backward", "multilabel_margin_loss_backward"),
)
_GRIDS = {"grid_sampler_2d_backward": 2, "grid_sampler_3d_backward": 2}
_ORDERINGS = (
    *("argmax", "argmin", "max", "min", "sort", "topk", "kthvalue", "median", "nanmedian", "cummax", "cummin"),
)
_POOLS = {
    "max_pool2d_with_indices": 2,
    "max_pool3d_with_indices": 3,
    "adaptive_max_pool2d": 2,
    "adaptive_max_pool3d": 3,
}


@dataclass(frozen=True)
class Jump:
    """One call of a discontinuous op."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    positions: tuple[int, ...]
    """The positions of the operands that decide. The first is the one to push."""
    rule: Callable[["Jump", Any, int], Any]
    """Takes a margin and a direction, and returns the result if each close call falls to that side (1 or -1)."""

    @property
    def operands(self) -> list[Any]:
        return [self.args[position] for position in self.positions]

    def run(self, operand: Any = None) -> Any:
        """Runs the op, with another first operand if one is given."""
        if operand is None:
            return self.op(*self.args, **self.kwargs)
        args = list(self.args)
        in_place = self.op._schema.is_mutable and self.positions[0] == 0 and not self.kwargs.keys() & {"out", "values"}
        args[self.positions[0]] = args[0].copy_(operand) if in_place else operand
        return self.op(*args, **self.kwargs)


def margin_of(exact: list[Any], rounded: list[Any]) -> Any:
    """Returns how far another order of rounding may move the operands, going by how far eager's did.

    An operand that eager got exactly, such as an input, has no margin: `>=` compiled as `>` is still a fault.
    """
    margin = torch.zeros((), dtype=torch.float64, device=exact[0].device)
    for wide, narrow in zip(exact, rounded, strict=False):
        if not wide.is_floating_point() or wide.shape != narrow.shape or not wide.numel():
            continue
        size, error = (x.abs().nan_to_num(0, 0) for x in (wide, wide - narrow.to(wide.dtype)))
        if narrow.dtype is torch.float64 and not torch.equal(size.float().double(), size):
            error = error + 1e-14 * size.mean()
        if error.any():
            reach = 8 * error.square().mean().sqrt() + 4 * error + 2 * torch.finfo(narrow.dtype).eps * size
            reach = reach * ((wide != 0) | (error != 0))
            margin = margin + (reach if wide.shape == exact[0].shape else reach.max())
    return margin


def jump_of(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Jump | None:
    name = base_name(op)
    floats = tuple(i for i, x in enumerate(args[:3]) if isinstance(x, torch.Tensor) and x.is_floating_point())
    if op.namespace != "aten":
        return None
    if name in _ORDERINGS and (name.startswith("arg") or len(op._schema.returns) == 2):
        return Jump(op, args, kwargs, (0,), _reorder) if args[0].numel() > 1 and not op._schema.is_mutable else None
    if not floats:
        return None
    if name in _POOLS:
        return Jump(op, args, kwargs, (0,), _demote_winners)
    if name in ("eq", "ne") and not op._schema.is_mutable:
        return Jump(op, args, kwargs, floats, _loosen_equality)
    if name == "relu":
        return Jump(op, args, kwargs, (0,), _open_relu)
    if name in _KINKS or name in _GRIDS:
        return Jump(op, args, kwargs, (_GRIDS.get(name, 1),), _push)
    if name == "copy" and floats == (1,) and not args[0].is_complex():
        return Jump(op, args, kwargs, floats, _push)
    cast = kwargs.get("dtype") if name == "_to_copy" else None
    if name in _STEPS or kwargs.get("rounding_mode") or (cast and not (cast.is_floating_point or cast.is_complex)):
        return Jump(op, args, kwargs, floats, _push)
    return None


def _push(jump: Jump, margin: Any, direction: int) -> Any:
    return jump.run(jump.operands[0] + direction * margin)


def _loosen_equality(jump: Jump, margin: Any, direction: int) -> Any:
    """Treats close values as equal. Equal ones stay so, since the gradient of `amax` finds its winner that way."""
    left, right = jump.args
    close = (left == right) | ((left - right).abs() <= margin)
    return close if base_name(jump.op) == "eq" else ~close


def _open_relu(jump: Jump, margin: Any, direction: int) -> Any:
    """Makes relu slightly positive just below zero, since its gradient looks at its result."""
    (x,) = jump.operands
    return jump.run(torch.where((x <= 0) & (x > -margin), 1e-300, x) if direction > 0 else None)


def _tie_breaker(x: Any) -> Any:
    return 1e-12 * x.abs().nan_to_num(0, 0) + 1e-200 if x.is_floating_point() else 0.25


def _reorder(jump: Jump, margin: Any, direction: int) -> Any:
    """Pushes neighbours in rank in opposite ways. Only the indices change."""
    (x,) = jump.operands
    dim, stable = (argument(jump.op, jump.args, jump.kwargs, name) for name in ("dim", "stable"))
    wide = x.double()
    ranked, dim = (wide.flatten(), 0) if dim is None else (wide, dim)
    side = (ranked.argsort(dim=dim, stable=True).argsort(dim=dim) % 2 * 2 - 1).reshape(x.shape)
    reach = margin if stable else margin + _tie_breaker(x)
    # Infinities tie as well, as the masked entries of a top-k do.
    pushed = jump.run(wide.clamp(-1e300, 1e300) + direction * side * (reach + 1e290 * wide.isinf().double()))
    return pushed if isinstance(pushed, torch.Tensor) else (jump.run()[0], pushed[1])


def _demote_winners(jump: Jump, margin: Any, direction: int) -> Any:
    (x,) = jump.operands
    values, indices = jump.run()
    if direction > 0:
        return values, indices
    plane = -_POOLS[base_name(jump.op)]
    won = torch.zeros_like(x).flatten(plane).scatter(-1, indices.flatten(plane), 1.0).reshape(x.shape)
    return values, jump.run(x - 2 * won * (margin + _tie_breaker(x)))[1]
