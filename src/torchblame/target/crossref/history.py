"""Remembers which calls have been checked, in bounded memory."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field

from torchblame.model.checks.mismatch import Lie
from torchblame.target.crossref.fakes.promises import Promise

MAX_VARIANTS = 32
"""How many sets of numbers are each checked for one op and one set of tensor metadata, before sampling starts."""
MAX_RECORDS = 1 << 14


@dataclass
class CallRecord:
    """What is known about one op with one set of arguments."""

    calls: int = 0
    promise: Promise | None = None
    lies: tuple[Lie, ...] = ()


@dataclass
class _CallFamily:
    records: dict[Hashable, CallRecord] = field(default_factory=dict)
    overflow: int = 0


def is_sampled(count: int) -> bool:
    """Whether to check this call of a series: the first four, and then each power of two."""
    return count <= 4 or count.bit_count() == 1


class History:
    def __init__(self) -> None:
        self._families: OrderedDict[Hashable, _CallFamily] = OrderedDict()
        self._records = 0

    def record_for(self, family_key: Hashable, numbers: Hashable) -> CallRecord | None:
        """Returns the call's record, or None to skip a call whose scalars keep changing, as a learning rate does."""
        family = self._families.get(family_key) or self._families.setdefault(family_key, _CallFamily())
        if record := family.records.get(numbers):
            return record
        if len(family.records) >= MAX_VARIANTS:
            family.overflow += 1
            return CallRecord() if is_sampled(family.overflow) else None
        record = family.records[numbers] = CallRecord()
        self._records += 1
        while self._records > MAX_RECORDS and self._families:
            self._records -= len(self._families.popitem(last=False)[1].records)
        return record
