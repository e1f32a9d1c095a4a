"""The elements in which a compiled result differs, less those for which some run has shown a reason.

An element is explained by a run in which that element moved too. Two correct programs never round alike, so the run
need only come near. The difference as a whole must then be no larger than that of such runs, both as it is and with
each element capped at a tenth of its own size: one element that jumps in some run does not excuse all the others.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from torchblame.target.compare.copies.chunks import CHUNK, chunks
from torchblame.target.compare.judging.distance import Magnitude, kinds, pieces
from torchblame.target.compare.trials.nudging import epsilon, last_digit
from torchblame.target.compare.trials.typical import has_slices, typical


@dataclass(frozen=True)
class Allowance:
    """How many times a run's own movement compiled code may differ by."""

    overall: float
    """In root mean square."""
    peak: float
    """In any element, against the element that moved most."""
    element: float
    """In an element, against that same element, which may have moved little by luck."""
    surroundings: float = 0.0
    """In an element, against what is typical of its row and of its column."""


_INTEGER_STEPS = 2
_LAST_DIGITS = 4
_CAP = 0.1
_SINGLE = torch.finfo(torch.float32).eps
_NOTHING = 1e-5
"""A value this much smaller than the noise around it counts as zero."""
_STRAGGLERS = 1e-4
"""Among many elements, this share has had no luck in any run."""
_STRAGGLER_SIZE = 1000
"""They are excused up to this many times the typical noise of the whole value."""


class Discrepancy:
    def __init__(self, actual: Any, expected: Any, exact: Any, *, labels: bool) -> None:
        """Measures from eager or float64, whichever is nearer. Of `labels`, such as indices, none is near another."""
        self.floats, self.labels = expected.is_floating_point(), labels
        self.digit = epsilon(expected.dtype) if self.floats else 0.0
        self._last = last_digit(expected.dtype) if self.floats else 0.0
        self.tiny = float(torch.finfo(expected.dtype).tiny) if self.floats else 0.0
        self.dtype = torch.float64 if expected.element_size() > 4 or not self.floats else torch.float32
        stored = torch.bfloat16 if expected.numel() > CHUNK and expected.element_size() <= 4 else self.dtype
        self.sizes = torch.empty_like(expected, dtype=stored)
        """How far off each element is, or zero once that is explained. Infinite for a wrong NaN or infinity."""
        self.unstable: Any = None
        """A mask of the elements that are finite in some runs and not in others."""
        self._capped = 0.0
        """The norm of what lies beyond last digits, with each element capped."""
        self.rms = Magnitude.of_all(self._measure(actual, expected, exact)).rms
        self.only_last_digits = not self.count()
        self.misplaced = sum(int(sizes.isinf().sum()) for (sizes,) in chunks(self.sizes))
        self._smooth = self._sudden = self._straggler = 0.0
        self._capped_allowed = {False: 0.0, True: 0.0}
        """By smooth runs, and by sudden ones."""

    def _measure(self, *tensors: Any) -> Iterator[Any]:
        """Fills `sizes`, and yields the finite differences as they are before last digits are forgiven."""
        for stored, *values in chunks(self.sizes, *tensors):
            actual, expected, exact = map(self._wide, values)
            apart = torch.minimum(self._apart(actual, expected), self._apart(actual, exact))
            wrong = None
            if not math.isfinite(apart.sum() + expected.sum() + exact.sum()):
                apart = torch.where(actual.isfinite() & expected.isfinite() & exact.isfinite(), apart, 0)
                wrong = _wrongly_non_finite(actual, values[1], exact)
            forgiven = self._last * (expected.abs() + self.tiny) + _flushed(self.tiny)
            stored.copy_(torch.where(apart > forgiven, apart, 0))
            if self.floats:
                self._capped = math.hypot(self._capped, _capped(stored, expected.abs().minimum(exact.abs())))
            if wrong is not None:
                stored.masked_fill_(wrong, math.inf)
            yield apart

    def _wide(self, tensor: Any) -> Any:
        return tensor if tensor.element_size() > 4 and tensor.dtype.is_signed else tensor.to(self.dtype)

    def _apart(self, one: Any, other: Any) -> Any:
        if self.floats:
            return (one - other).abs_()
        unequal = (one != other).double()  # Float64 cannot tell large hashes or timestamps apart.
        return unequal if self.labels else (one.double() - other.double()).abs_().maximum(unequal)

    def _movements(self, moved: Any, centre: Any) -> Iterator[tuple[Any, Any, Any]]:
        """Yields chunks of `sizes`, of how far each finite element moved, and of where it was."""
        for sizes, *values in chunks(self.sizes, moved, centre):
            now, before = map(self._wide, values)
            yield sizes, self._apart(now, before).to(self.dtype).nan_to_num_(0, 0), before

    def weigh(self, moved: Any, centre: Any, allowance: Allowance, *, sudden: bool = False) -> Magnitude:
        """Explains what it can by how a run moved from `centre`, and returns the size of that movement.

        A `sudden` movement is that of close calls falling the other way. It says nothing about other elements.
        """
        whole = Magnitude.of_all(movement for _, movement, _ in self._movements(moved, centre))
        most, capped = allowance.peak * whole.peak, 0.0
        for sizes, movement, before in self._movements(moved, centre) if whole.peak else ():
            allowed = movement * (allowance.element if self.floats else _INTEGER_STEPS)
            if self.floats:
                size = before.abs().nan_to_num_(0, 0)
                capped = math.hypot(capped, _capped(movement, size))
                if not sudden:
                    allowed = torch.maximum(allowed, self._by_surroundings(movement, size, allowance, most))
            sizes.masked_fill_(sizes <= allowed.clamp_(max=most), 0)
        self._capped_allowed[sudden] = max(self._capped_allowed[sudden], allowance.peak * capped)
        if sudden:
            self._sudden = max(self._sudden, allowance.overall * whole.rms)
        else:
            self._smooth = max(self._smooth, allowance.overall * whole.rms)
        return whole

    def _by_surroundings(self, movement: Any, size: Any, allowance: Allowance, most: float) -> Any:
        """Returns what each element is allowed however little it moved itself."""
        live = (size != 0) | (movement != 0)
        usual = float(typical(movement.flatten(), live.flatten()))
        self._straggler = max(self._straggler, min(most, _STRAGGLER_SIZE * usual))
        # One kernel may cancel to zero where another leaves a trace.
        trace = allowance.surroundings * min(usual, _SINGLE * float(typical(size.flatten(), live.flatten())))
        allowed = torch.where(size < _NOTHING * trace, trace, _LAST_DIGITS * self.digit * size)
        return allowed.maximum(allowance.surroundings * typical(movement, live)) if has_slices(movement) else allowed

    def spread(self, moved: Any, centre: Any, allowance: Allowance) -> None:
        """Explains as many other elements as this run moved. Once one flip brings about another, runs part ways."""
        peak = count = 0.0
        for _, movement, before in self._movements(moved, centre):
            peak = max(peak, float(movement.max()))
            count += int((movement > _LAST_DIGITS * self.digit * before.abs()).sum())
        if self.count() <= count:
            self.sizes.masked_fill_(self.sizes <= allowance.peak * peak, 0)

    def note_instability(self, moved: Any, centre: Any) -> None:
        if not self.floats or all(math.isfinite(a.sum() + b.sum()) for a, b in pieces(moved, centre)):
            return
        if self.unstable is None:
            self.unstable = torch.zeros_like(self.sizes, dtype=torch.bool)
        for mask, now, before in pieces(self.unstable, moved, centre):
            mask.logical_or_(kinds(now) != kinds(before))

    def count(self) -> int:
        """Returns how many elements are still unexplained."""
        return int(self.sizes.count_nonzero())

    @property
    def overall(self) -> float:
        """The difference as a whole, as a multiple of what the runs so far allow."""
        allowed = math.hypot(self._smooth, self._sudden)
        return self.rms / allowed if allowed else math.inf if self.rms else 0.0

    @property
    def is_explained(self) -> bool:
        if self.only_last_digits:
            return True
        few = self.count() <= _STRAGGLERS * self.sizes.numel() and float(self.sizes.max()) <= self._straggler
        return few and self.overall <= 1 and self._capped <= math.hypot(*self._capped_allowed.values())

    @property
    def is_unstable(self) -> bool:
        """Whether all that is unexplained lies where some run had other NaNs or infinities."""
        return self.unstable is not None and not self.sizes.masked_fill(self.unstable, 0).any()

    def worst(self) -> tuple[int, ...]:
        """Returns the index of the unexplained element that is furthest off."""
        return tuple(int(each) for each in torch.unravel_index(self.sizes.argmax(), self.sizes.shape))


def _capped(differences: Any, sizes: Any) -> float:
    """Returns the norm of the differences, of which none counts for more than a small part of its element's size."""
    return Magnitude.of(torch.fmin(differences, _CAP * sizes)).rms * math.sqrt(sizes.numel())


def _flushed(tiny: float) -> float:
    """Returns the size below which a kernel may flush a number to zero. Halves are computed in float32."""
    return min(tiny, float(torch.finfo(torch.float32).tiny))


def _wrongly_non_finite(actual: Any, expected: Any, exact: Any) -> Any:
    """Marks wrong NaNs and infinities.

    Where eager overflows any answer will do, and where it rounds to nearly that, overflow. A constant, such as a
    clamp's bound or what `nan_to_num` puts in, has no rounding.
    """
    limit, half = torch.finfo(expected.dtype).max, torch.finfo(torch.float16).max
    near = limit * (1 - max(0.01, _LAST_DIGITS * epsilon(expected.dtype)))
    expected = expected.to(actual.dtype)
    size = expected.abs()
    near_overflow = size.isfinite() & ((size > near) | ((size > 0.99 * half) & (size <= half)))
    near_overflow &= (exact != expected) & (exact.abs() < torch.finfo(exact.dtype).max)
    # The float8 types that have no infinity overflow to NaN.
    overflowed = near_overflow & ((actual == expected * math.inf) | (limit < half / 2))
    return (kinds(expected) == kinds(exact)) & ~overflowed & (kinds(actual) != kinds(expected))
