"""The ways in which one ATen call can be made wrong, whichever part of the compiler is handling it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._inductor.lowering import lowerings
from torch.utils._pytree import tree_map_only

aten, prims = torch.ops.aten, torch.ops.prims
KINDS = ("op", "operand", "constant", "mask", "direction")
RESULT = "result"

Emit = Callable[..., Any]
"""Takes an op and its arguments, and returns the result in the compiler's own terms: a tensor, a node or a loop."""


def _pairs(text: str) -> list[list[str]]:
    return [pair.split(">") for pair in text.split()]


_FOR_FLOATS = _pairs(
    "mul>div div>mul exp>exp2 exp>expm1 expm1>exp log>log2 log>log1p log1p>log tanh>erf tanh>sin erf>tanh sigmoid>tanh "
    "sqrt>rsqrt rsqrt>reciprocal reciprocal>rsqrt sin>cos cos>sin sin>tanh round>floor round>trunc floor>trunc "
    "floor>round relu>abs neg>abs abs>relu sign>tanh sum>mean mean>sum cumsum>cumprod"
)
_FOR_NUMBERS = _pairs(
    "add>sub sub>add remainder>fmod bitwise_xor>bitwise_or bitwise_and>bitwise_or logical_and>logical_or"
)
_BOUNDARIES = _pairs("lt>le le>lt gt>ge ge>gt eq>ge ne>gt")
_OPPOSITES = _pairs(
    "lt>gt le>ge gt>lt ge>le amax>amin amin>amax argmax>argmin maximum>minimum minimum>maximum clamp_min>clamp_max "
    "clamp_max>clamp_min floor>ceil"
)
_COMMUTATIVE = {"add", "mul", "maximum", "minimum", "eq", "ne", "bitwise_and", "bitwise_or", "bitwise_xor"}
_NUMBER_TYPES = {"number", "Tensor", "float", "Optional[number]", "Optional[float]"}


class Change(NamedTuple):
    kind: str
    how: str
    at: str = ""
    """The name of an argument, or the result."""
    to: str = ""
    """The other op, the other argument, or a number."""

    def __str__(self) -> str:
        return " ".join(filter(None, (self.at, self.how, self.to)))


@dataclass(frozen=True)
class Call:
    """A call on example tensors, of which only shapes and dtypes are read."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any

    def named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip((each.name for each in self.op._schema.arguments), args, strict=False)) | kwargs

    @property
    def signature(self) -> str:
        """Tells this use of the op from most others, and does not depend on how the rest is compiled."""
        return str(tree_map_only(Tensor, lambda x: f"{x.dtype}{list(x.shape)}", [*self.args, *self.kwargs.values()]))


def changes_of(call: Call) -> Iterator[Change]:
    """Yields every change that applies to the call. Each keeps the shape and dtype of its result."""
    if torch.Tag.nondeterministic_seeded in call.op.tags or call.op.namespace not in ("aten", "prims"):
        return
    schema, given = {each.name: each for each in call.op._schema.arguments}, call.named(call.args, call.kwargs)
    name = call.op.overloadpacket.__name__
    written = {each.name for each in schema.values() if each.alias_info and each.alias_info.is_write}
    tensors = {key: value for key, value in given.items() if isinstance(value, Tensor) and key not in written}
    result = {RESULT: call.result} if isinstance(call.result, Tensor) and not written else {}
    is_float = all(x.is_floating_point() for x in (tensors or result).values())

    swaps = [("op", _FOR_NUMBERS + (_FOR_FLOATS if is_float else [])), ("mask", _BOUNDARIES), ("direction", _OPPOSITES)]
    for kind, pairs in swaps:
        yield from (Change(kind, "becomes", to=new) for old, new in pairs if old == name and _sibling(call.op, new))
    if len(given) == 1 and result and any(_alike(x, call.result) for x in tensors.values()):
        yield Change("op", "is dropped")

    for key, x in tensors.items():
        for other in (other for other, y in tensors.items() if other != key and _alike(x, y)):
            yield Change("operand", "is replaced by", key, other)
            if key < other and name not in _COMMUTATIVE:
                yield Change("operand", "is swapped with", key, other)
        if x.ndim and x.shape[-1] > 1:
            yield Change("operand", "is shifted by one", key)

    for key, value in given.items():
        if type(value) in (int, float) and math.isfinite(value) and str(schema[key].type) in _NUMBER_TYPES:
            yield from _constants(key, value, is_float)
        elif key == "dim" and name in ("cumsum", "sort") and tensors["self"].ndim > 1:
            yield Change("direction", "is the previous dimension", key)
        elif key in ("largest", "descending", "accumulate"):
            yield Change("direction", "is negated", key)
    if result and call.result.is_floating_point():
        yield from (Change("constant", "is scaled by", RESULT, factor) for factor in ("1.001", "1.01", "1.1"))

    for key, x in (tensors | result).items():
        if x.dtype is torch.bool:
            yield Change("mask", "is inverted", key)
        if x.ndim and x.shape[-1] > 1:
            yield Change("mask", "loses its last lane", key)
            yield Change("direction", "has its lanes reversed", key)
        if x.ndim > 1 and x.shape[0] > 1:
            yield Change("mask", "loses its last row", key)
            yield Change("mask", "loses one element", key)
            yield Change("direction", "has its rows reversed", key)
        if x.ndim > 1 and x.shape[-1] == x.shape[-2] > 1:
            yield Change("direction", "is transposed", key)


def changed(change: Change, call: Call, emit: Emit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Emits the call with the change, on these arguments, and returns its result."""
    if change.at == RESULT:
        return _edited(change, emit, emit(call.op, *args, **kwargs), call.result)
    if change.how == "becomes":
        return emit(_sibling(call.op, change.to), *args, **kwargs)
    if change.how == "is dropped":
        return emit(aten.clone.default, args[0])
    given, examples = call.named(args, kwargs), call.named(call.args, call.kwargs)
    value = given[change.at]
    match change.how:
        case "is replaced by":
            given[change.at] = given[change.to]
        case "is swapped with":
            given[change.at], given[change.to] = given[change.to], value
        case "is multiplied by":
            given[change.at] = value * float(change.to)
        case "is raised by":
            given[change.at] = value + (int(change.to) if change.to.isdecimal() else float(change.to))
        case "is the previous dimension":
            given[change.at] = (value - 1) % examples["self"].ndim
        case "is negated":
            given[change.at] = not value
        case _:
            given[change.at] = _edited(change, emit, value, examples[change.at])
    return emit(call.op, *list(given.values())[: len(args)], **{key: given[key] for key in kwargs})


def _constants(key: str, value: float, is_float: bool) -> Iterator[Change]:
    if not is_float or key in ("correction", "exponent"):
        yield Change("constant", "is raised by", key, "1")
    elif value == 0:
        yield Change("constant", "is raised by", key, "0.01")
    else:
        factors = ("1.01", "10", "0") if abs(value) <= 1e-3 else ("1.001", "1.01", "1.1", "2")
        yield from (Change("constant", "is multiplied by", key, factor) for factor in factors)


def _edited(change: Change, emit: Emit, x: Any, example: Tensor) -> Any:
    shape, last = list(example.shape), example.ndim - 1

    def without(index: int, layout: list[int]) -> Any:
        place = {"device": example.device}
        count = emit(
            prims.iota.default, math.prod(layout), start=0, step=1, dtype=torch.int64, requires_grad=False, **place
        )
        kept = emit(aten.ne.Scalar, emit(aten.view.default, count, layout), index)
        return emit(aten.where.self, kept, x, emit(aten.full.default, [], 0, dtype=example.dtype, **place))

    match change.how:
        case "is scaled by":
            return emit(aten.mul.Tensor, x, float(change.to))
        case "is inverted":
            return emit(aten.logical_not.default, x)
        case "loses its last lane":
            return without(shape[-1] - 1, shape[-1:])
        case "loses its last row":
            return without(shape[0] - 1, [shape[0], *[1] * last])
        case "loses one element":
            return without(example.numel() // 3, shape)
        case "has its lanes reversed":
            return emit(prims.rev.default, x, [last])
        case "has its rows reversed":
            return emit(prims.rev.default, x, [0])
        case "is transposed":
            turned = emit(aten.permute.default, x, [*range(last - 1), last, last - 1])
            return emit(aten.clone.default, turned, memory_format=torch.contiguous_format)
        case "is shifted by one":
            parts = [emit(aten.slice.Tensor, x, last, 1, shape[-1]), emit(aten.slice.Tensor, x, last, 0, 1)]
            return emit(aten.cat.default, parts, last)
    raise ValueError(f"no such change: {change}")


def _alike(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and one.dtype == other.dtype


def _sibling(op: Any, name: str) -> Any:
    """Returns the overload of another op that takes the same arguments, if Inductor can lower it."""
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    sibling = getattr(packet, "dim" if op is aten.sum.dim_IntList else op._overloadname, None)
    return sibling if sibling in lowerings else None
