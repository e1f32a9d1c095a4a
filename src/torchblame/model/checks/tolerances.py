"""Rules of thumb for the size of rounding, by dtype. A difference is relative to the scale of the tensor."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Precision:
    tolerance: float
    """A difference up to this is most likely rounding, so cheap runs are tried on it before a float64 run."""
    without_reference: float
    """Where there is no such run, as for one kernel or in a repro, a difference is wrong if it is larger than this."""
    bits: int
    """How many binary digits compiled code keeps at least."""

    @property
    def narrow(self) -> bool:
        return self.bits < 16


# Long sums in float32 lose several bits more in one order than in another. Narrower dtypes are summed in float32.
DOUBLE, SINGLE = Precision(1e-6, 1e-3, 30), Precision(1e-4, 1e-3, 20)
HALF, COARSE = Precision(2e-3, 3e-2, 11), Precision(1e-2, 3e-2, 8)
_BY_DTYPE = {"float64": DOUBLE, "complex128": DOUBLE, "float32": SINGLE, "complex64": SINGLE, "float16": HALF}


def narrowest(dtypes: Iterable[str]) -> Precision:
    """Returns the precision of the narrowest of these floating-point dtypes, which are named without `torch.`."""
    return min((_BY_DTYPE.get(dtype, COARSE) for dtype in dtypes), key=lambda each: each.bits, default=SINGLE)
