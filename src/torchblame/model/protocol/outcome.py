"""What came of one run under a plan."""

from enum import Enum

from msgspec import Struct

from torchblame.model.checks.comparison import Tally
from torchblame.model.checks.kernels import KernelError
from torchblame.model.checks.mismatch import Coverage, Mismatch
from torchblame.model.decisions.decision import Decision
from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import FatalCall
from torchblame.model.failure import Failure
from torchblame.model.files.changes import FileChange
from torchblame.model.front_ends import FrontEnd
from torchblame.model.programs.capture import Capture
from torchblame.model.programs.program import Sample
from torchblame.model.protocol.held import HeldCall
from torchblame.model.source import Source


class Footprint(Struct, frozen=True, omit_defaults=True):
    """What a run of the script does to the machine. Only the first run is watched this closely."""

    written: tuple[str, ...] = ()
    ports: tuple[int, ...] = ()
    memory: int = 0
    """The peak resident size of all its processes, in bytes."""
    imported: tuple[str, ...] = ()
    """The user's own source files."""
    read: tuple[str, ...] = ()
    """Other files under its working directory that it opened."""
    cores: float = 0.0
    """How many it kept busy, on average."""
    changes: tuple[FileChange, ...] = ()
    connects: bool = False
    """Whether it opened a network connection."""
    sets_environment: bool = False
    """Whether it did so before importing torch, which in a fork of the warm parent would come too late."""

    @property
    def is_traceless(self) -> bool:
        """Whether, as far as can be seen, nothing outside the job's own processes knows that it ran."""
        return not (self.written or self.changes or self.ports or self.connects)


class Flow(Struct, frozen=True):
    """The gradients that went into, or came out of, one autograd node."""

    place: int
    """Numbers the flows of a run so that each comes after those that it depends on."""
    node: str
    side: str
    source: tuple[Source, ...]
    digest: tuple[float, ...]


class Shortage(str, Enum):
    """What the machine had too little of."""

    MEMORY = "memory"
    DISK = "disk"


class Foreign(Struct, frozen=True):
    """Something compiled or exported that a run only loaded."""

    what: str
    source: tuple[Source, ...] = ()


class Outcome(Struct, frozen=True, omit_defaults=True):
    failure: Failure | None = None
    void: str | None = None
    """Why this run says nothing either way."""
    is_spoilt: bool = False
    """Whether it is void through the machine's doing, so that another try may fare better."""
    shortages: tuple[Shortage, ...] = ()
    """What its errors were about."""
    decisions: tuple[Decision, ...] = ()
    """Those that the compiler came to and that were on, in order."""
    refused: tuple[str, ...] = ()
    """The ids of those that it came to and that were off."""
    last_decision: str | None = None
    called_compile: bool = False
    front_ends: tuple[FrontEnd, ...] = ()
    """Those that it used besides torch.compile."""
    loaded: tuple[Foreign, ...] = ()
    doubts: tuple[tuple[str, str], ...] = ()
    """Why a failure without export may yet not be the script's own, each with what to try."""
    uncompared: tuple[str, ...] = ()
    """What the script has made of an exported program, and whose calls were not seen."""
    backends: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    gpus: int = 0
    """How many GPUs must be visible to it."""
    used_aot_autograd: bool = False
    fallbacks: tuple[str, ...] = ()
    """Reasons why code ran eagerly although no plan asked for that."""
    unavailable: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    flows: tuple[Flow, ...] = ()
    mismatches: tuple[Mismatch, ...] = ()
    coverage: Coverage | None = None
    tally: Tally | None = None
    capture: Capture | None = None
    held: HeldCall | None = None
    """If the job has not ended, but waits at the call that went wrong."""
    fatal_call: FatalCall | None = None
    kernels: tuple[KernelError, ...] = ()
    samples: dict[str, Sample] = {}
    call_seconds: float | None = None
    """How long the call took, in a replay that times it."""
    footprint: Footprint = Footprint()
    torch: str | None = None
    fresh: bool = True
    seconds: float = 0.0
    output: str = ""
    """The end of what it printed."""
    was_busy: bool = False
    """Whether other programs kept `call_seconds` from being measured well."""

    @property
    def passed(self) -> bool:
        return self.failure is None and self.void is None

    def of(self, *kinds: Kind) -> list[Decision]:
        return [decision for decision in self.decisions if decision.kind in kinds]
