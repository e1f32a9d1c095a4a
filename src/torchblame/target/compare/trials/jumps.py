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
_FLATS = (
    "relu",
    "clamp",
    "clamp_min",
    "clamp_max",
    "maximum",
    "minimum",
    "hardtanh",
    "hardsigmoid",
    "hardswish",
    "softshrink",
)
_GRIDS = {"grid_sampler_2d_backward": 2, "grid_sampler_3d_backward": 2}
_ORDERINGS = (
    *("argmax", "argmin", "max", "min", "sort", "topk", "kthvalue", "median", "nanmedian", "cummax", "cummin"),
)
FIRST_WINS = ("argmax", "argmin", "max", "min")
"""For these torch documents which of several equal values is chosen."""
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
    rule: Callable[["Jump", Any, Any], Any]
    """Takes each element's margin and direction, from -1 to 1, and returns the result if close calls fall that way."""

    @property
    def operands(self) -> list[Any]:
        return [self.args[position] for position in self.positions]

    @property
    def ranks(self) -> bool:
        return self.rule in (_reorder, _demote_winners)

    def run(self, operand: Any = None) -> Any:
        """Runs the op, with another first operand if one is given."""
        if operand is None:
            return self.op(*self.args, **self.kwargs)
        args = list(self.args)
        in_place = self.op._schema.is_mutable and self.positions[0] == 0 and not self.kwargs.keys() & {"out", "values"}
        args[self.positions[0]] = args[0].copy_(operand) if in_place else operand
        return self.op(*args, **self.kwargs)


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
    if name in ("gt", "ge", "lt", "le") and floats == (0, 1) and args[0].shape == args[1].shape:
        return Jump(op, args, kwargs, floats, _push_unequal)
    if name in _FLATS and floats[0] == 0 and "out" not in kwargs:
        return Jump(op, args, kwargs, floats, _leave_flat)
    if name in _KINKS or name in _GRIDS:
        return Jump(op, args, kwargs, (_GRIDS.get(name, 1),), _push)
    if name == "copy" and floats == (1,) and not args[0].is_complex():
        return Jump(op, args, kwargs, floats, _push)
    cast = kwargs.get("dtype") if name == "_to_copy" else None
    if name in _STEPS or kwargs.get("rounding_mode") or (cast and not (cast.is_floating_point or cast.is_complex)):
        return Jump(op, args, kwargs, floats, _push)
    return None


def _pushed(x: Any, by: Any) -> Any:
    """Adds nothing at all where there is no push, since -0.0 + 0.0 has another sign."""
    return torch.where(by != 0, x + by, x)


def _push(jump: Jump, margin: Any, direction: Any) -> Any:
    return jump.run(_pushed(jump.operands[0], direction * margin))


def _push_unequal(jump: Jump, margin: Any, direction: Any) -> Any:
    """Keeps equal pairs so, as `_loosen_equality` does. The gradient of `minimum` asks both questions of one pair."""
    left, right = jump.operands
    return _push(jump, margin * (left != right), direction)


def _loosen_equality(jump: Jump, margin: Any, direction: Any) -> Any:
    """Treats close values as equal. Equal ones stay so, since the gradient of `amax` finds its winner that way."""
    left, right = jump.args
    close = (left == right) | ((left - right).abs() <= margin * direction.abs())
    return close if base_name(jump.op) == "eq" else ~close


def _leave_flat(jump: Jump, margin: Any, direction: Any) -> Any:
    """Pushes the elements where the op is flat, so that those near the edge get a result that rounding could give."""
    x, push = jump.operands[0], direction * margin
    here, behind = (jump.op(each, *jump.args[1:], **jump.kwargs) for each in (x.clone(), x - push))
    return jump.run(_pushed(x, push * (here == behind)))


def _tie_breaker(x: Any) -> Any:
    return 1e-12 * x.abs().nan_to_num(0, 0) + 1e-200 if x.is_floating_point() else 0.25


def _reorder(jump: Jump, margin: Any, direction: Any) -> Any:
    """Pushes neighbours in rank in opposite ways. Only the indices change.

    Equal exact values change places only where torch leaves their order open.
    """
    (x,) = jump.operands
    dim, stable = (argument(jump.op, jump.args, jump.kwargs, name) for name in ("dim", "stable"))
    ties_are_open = not (stable or base_name(jump.op) in FIRST_WINS)
    if not (ties_are_open or margin.any()):
        return jump.run()
    wide = x.double()
    ranked, dim = (wide.flatten(), 0) if dim is None else (wide, dim)
    side = (ranked.argsort(dim=dim, stable=True).argsort(dim=dim) % 2 * 2 - 1).reshape(x.shape)
    if ties_are_open:  # Infinities tie as well, as the masked entries of a top-k do.
        wide, margin = wide.clamp(-1e300, 1e300), margin + _tie_breaker(x) + 1e290 * wide.isinf().double()
    pushed = jump.run(wide + direction * side * margin)
    return pushed if isinstance(pushed, torch.Tensor) else (jump.run()[0], pushed[1])


def _demote_winners(jump: Jump, margin: Any, direction: Any) -> Any:
    """Lets the runner-up win where the direction is negative, or any near it if that differs between elements."""
    (x,) = jump.operands
    values, indices = jump.run()
    plane = -_POOLS[base_name(jump.op)]
    won = torch.zeros_like(x).flatten(plane).scatter(-1, indices.flatten(plane), 1.0).reshape(x.shape)
    return values, jump.run(x + (2 * won - 1) * direction * (margin + _tie_breaker(x)))[1]
