"""What came of one run under a plan."""

from enum import Enum

from msgspec import Struct

from torchblame.model.decision import Decision, Kind
from torchblame.model.mismatch import Coverage, Mismatch
from torchblame.model.source import Source


class Ending(str, Enum):
    EXCEPTION = "exception"
    STATUS = "status"
    SIGNAL = "signal"
    TIMEOUT = "timeout"


class Failure(Struct, frozen=True):
    ending: Ending
    what: str
    """The exception's type, the signal's name or the exit status."""
    signature: str = ""
    """Where it arose, in terms that do not depend on the plan or on the figures in the message."""
    message: str = ""
    source: tuple[Source, ...] = ()
    compiling: bool = False
    """Whether the compiler was at work, as opposed to the script or the compiled code."""
    traced_source: tuple[Source, ...] = ()
    """For an error from Dynamo, the line that it was tracing."""

    def same_as(self, other: "Failure") -> bool:
        return self._identity == other._identity

    @property
    def _identity(self) -> tuple[object, ...]:
        return self.ending, self.what, self.signature, self.compiling

    @property
    def could_be_a_check(self) -> bool:
        """Whether the script may have ended itself because it did not like a result."""
        return self.ending in (Ending.EXCEPTION, Ending.STATUS) and not self.compiling

    def __str__(self) -> str:
        when = " while compiling" if self.compiling else ""
        if self.ending is Ending.EXCEPTION:
            headline = next(iter(self.message.splitlines()), "")
            return f"{self.what}{when}" + (f": {headline}" if headline else "")
        if self.ending is Ending.STATUS:
            return f"exit status {self.what}" + (" after a compile error" if self.compiling else "")
        return f"killed by {self.what}{when}" if self.ending is Ending.SIGNAL else f"no end after {self.what}{when}"


class Footprint(Struct, frozen=True, omit_defaults=True):
    """What a run of the script does to the machine. Only the first run is watched this closely."""

    written: tuple[str, ...] = ()
    ports: tuple[int, ...] = ()
    memory: int = 0
    """The peak resident size of all its processes, in bytes."""
    imported: tuple[str, ...] = ()
    """The user's own source files."""


class Flow(Struct, frozen=True):
    """The gradients that went into, or came out of, one autograd node."""

    place: int
    """Numbers the flows of a run so that each comes after those that it depends on."""
    node: str
    side: str
    source: tuple[Source, ...]
    digest: tuple[float, ...]


class Outcome(Struct, frozen=True, omit_defaults=True):
    failure: Failure | None = None
    void: str | None = None
    """Why this run says nothing either way."""
    decisions: tuple[Decision, ...] = ()
    """Those that the compiler came to and that were on, in order."""
    refused: tuple[str, ...] = ()
    """The ids of those that it came to and that were off."""
    last_decision: str | None = None
    called_compile: bool = False
    backends: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    used_aot_autograd: bool = False
    fallbacks: tuple[str, ...] = ()
    """Reasons why code ran eagerly although no plan asked for that."""
    unavailable: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    flows: tuple[Flow, ...] = ()
    mismatches: tuple[Mismatch, ...] = ()
    coverage: Coverage | None = None
    footprint: Footprint = Footprint()
    torch: str | None = None
    fresh: bool = True
    seconds: float = 0.0
    output: str = ""
    """The end of what it printed."""

    @property
    def passed(self) -> bool:
        return self.failure is None and self.void is None

    def of(self, *kinds: Kind) -> list[Decision]:
        return [decision for decision in self.decisions if decision.kind in kinds]
