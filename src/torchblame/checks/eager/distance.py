"""How far apart two tensors are, relative to their own scale."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

_MASK_SIZE = 1e4


@dataclass(frozen=True)
class Precision:
    tolerance: float
    """A relative difference up to this is never a fault."""
    bits: int
    """Rounding each result to so many bits is no kinder than compiled code may be."""

    @property
    def narrow(self) -> bool:
        return self.bits < 16


# Long sums in float32 lose several bits more in one order than in another. Narrower dtypes are summed in float32.
_PRECISIONS = {
    torch.float64: Precision(1e-6, 30),
    torch.complex128: Precision(1e-6, 30),
    torch.float32: Precision(1e-4, 20),
    torch.complex64: Precision(1e-4, 20),
    torch.float16: Precision(2e-3, 11),
}
_COARSE = Precision(1e-2, 8)


def precision_of(dtypes: Iterable[Any]) -> Precision:
    """That of the narrowest floating-point dtype."""
    found = [_PRECISIONS.get(dtype, _COARSE) for dtype in dtypes if dtype.is_floating_point or dtype.is_complex]
    return min(found, key=lambda precision: precision.bits, default=_PRECISIONS[torch.float32])


def numbers(value: Any) -> Any:
    """A real, dense tensor of at least 32 bits with the same numbers, outside autograd."""
    if not isinstance(value, torch.Tensor):
        return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    value = value.detach()
    if value.layout is not torch.strided:
        value = value.to_dense()
    if value.is_complex():
        value = torch.view_as_real(value.resolve_conj())
    return value.float() if value.is_floating_point() and value.element_size() < 4 else value


@dataclass(frozen=True)
class Size:
    """The root mean square sees a small error in all elements, and the peak a large error in one."""

    rms: float
    peak: float

    @classmethod
    def of(cls, tensor: Any) -> "Size":
        if not tensor.numel():
            return cls(0.0, 0.0)
        low, high = torch.aminmax(tensor)
        peak = max(abs(low.item()), abs(high.item()))
        if peak == 0 or not math.isfinite(peak):
            return cls(peak, peak)
        unit = 1.0 if 1e-12 < peak < 1e12 else peak  # Squares must stay in range.
        norm = torch.linalg.vector_norm(tensor if unit == 1.0 else tensor.double() / unit).item()
        return cls(unit * norm / math.sqrt(tensor.numel()), peak)

    def relative_to(self, scale: "Size") -> float:
        """Next to a tensor of zeros, which has no scale, a size counts as it is."""
        return max(self.rms / scale.rms, self.peak / scale.peak) if scale.rms else self.peak


@dataclass(frozen=True)
class Gap:
    absolute: float
    relative: float
    non_finite: bool = False
    """Whether NaN and infinity lie in different places. The figures are about the other elements."""


def gap(actual: Any, expected: Any) -> Gap:
    if not expected.is_floating_point():
        share = share_unequal(actual, expected)
        return Gap((actual.double() - expected.double()).abs().max().item() if share else 0.0, share)
    error, scale = Size.of(actual - expected), Size.of(expected)
    if math.isfinite(error.peak) and (scale.peak < _MASK_SIZE or not error.peak):
        return Gap(error.peak, error.relative_to(scale))
    kept = measurable(actual, expected)
    error, scale = Size.of(actual[kept].double() - expected[kept].double()), Size.of(expected[kept])
    return Gap(error.peak, error.relative_to(scale), bool((kinds(actual) != kinds(expected)).any()))


def measurable(actual: Any, expected: Any) -> Any:
    """The finite elements, less the huge fill values of a mask, which would swamp the scale."""
    finite = actual.isfinite() & expected.isfinite()
    size = expected.abs().nan_to_num(0, 0)
    peak = size.max() if size.numel() else 0.0
    fill = (actual == expected) & (size >= _MASK_SIZE) & (size >= peak / 2)
    rest = size.masked_fill(fill, 0)
    return finite & ~fill if fill.any() and rest.max() < peak / 100 else finite


def kinds(tensor: Any) -> Any:
    """0 for a finite element, 1 and -1 for the infinities, 2 for NaN."""
    return tensor.isposinf().char() - tensor.isneginf().char() + 2 * tensor.isnan().char()


def share_unequal(actual: Any, expected: Any) -> float:
    return float((actual != expected).sum().item() / max(expected.numel(), 1))
