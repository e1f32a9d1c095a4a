"""How a fault fares under another torch."""

from enum import Enum

from msgspec import Struct


class Fares(str, Enum):
    PASSES = "passes"
    FAILS = "fails"
    FAILS_OTHERWISE = "fails_otherwise"
    UNKNOWN = "unknown"


class Fate(str, Enum):
    """What became of the guilty decision."""

    ABSENT = "absent"
    SAME_CODE = "same_code"
    OTHER_CODE = "other_code"


_FARES = {
    Fares.PASSES: "passes there",
    Fares.FAILS: "fails there too",
    Fares.FAILS_OTHERWISE: "fails there in another way",
    Fares.UNKNOWN: "cannot be judged there",
}
_FATES = {
    Fate.ABSENT: "the guilty decision is not made there",
    Fate.SAME_CODE: "the guilty decision is made there too, and the generated code is the same",
    Fate.OTHER_CODE: "the guilty decision is made there too, with other generated code",
}


class Against(Struct, frozen=True):
    python: str
    torch: str
    subject: str
    """What was run, such as `the repro`."""
    fares: Fares
    detail: str = ""
    fate: Fate | None = None
    """It is known only if torchblame is installed there too."""
    diff: str = ""
    """From the code that is generated here to that there."""

    @property
    def result(self) -> str:
        return f"{self.subject} {_FARES[self.fares]}" + (f": {self.detail}" if self.detail else "")

    @property
    def fate_text(self) -> str:
        return _FATES[self.fate] if self.fate else ""
