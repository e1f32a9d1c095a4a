"""The result of an investigation, as it is stored in diagnosis.json."""

from enum import Enum

from msgspec import Struct

from torchblame.model.against import Against
from torchblame.model.checks.comparison import Tally
from torchblame.model.checks.kernels import KernelError
from torchblame.model.checks.mismatch import Coverage, Mismatch
from torchblame.model.decisions.kinds import Kind, Stage
from torchblame.model.decisions.plan import Plan, Rung
from torchblame.model.failure import Failure
from torchblame.model.files.changes import FileChange
from torchblame.model.front_ends import FrontEnd
from torchblame.model.source import Source
from torchblame.model.workload import Workload

FORMAT = 1


class Verdict(str, Enum):
    HEALTHY = "healthy"
    EXPECTED_DIFFERENCE = "expected_difference"
    FAULT = "fault"
    FAILS_WITHOUT_COMPILE = "fails_without_compile"
    INCONCLUSIVE = "inconclusive"
    SLOW = "slow"

    @property
    def exit_status(self) -> int:
        return {Verdict.FAULT: 1, Verdict.SLOW: 1, Verdict.FAILS_WITHOUT_COMPILE: 3, Verdict.INCONCLUSIVE: 4}.get(
            self, 0
        )


class Role(str, Enum):
    CAUSE = "cause"
    CONDITION = "condition"
    """The failure needs it too, but it is a less specific explanation."""
    SYMPTOM = "symptom"
    """The fault shows in it, and switching it off hides the fault there."""


class Place(Struct, frozen=True):
    graph: str | None = None
    direction: str | None = None
    source: tuple[Source, ...] = ()


class Culprit(Struct, frozen=True):
    kind: Kind
    name: str
    ops: tuple[str, ...] = ()
    source: tuple[Source, ...] = ()
    id: str = ""
    role: Role = Role.CAUSE
    fault: int = 1
    """Culprits with the same number fail together. Those with different numbers fail independently."""
    graph: str | None = None
    direction: str | None = None
    detail: str = ""
    alike: int = 0
    """How many more decisions of the same kind and name must be off as well."""
    everywhere: bool = False
    """Whether the script passes only with every decision of that kind and name off, in all its graphs."""
    elsewhere: tuple[Place, ...] = ()
    """Where those other decisions are made."""
    advice: tuple[str, ...] = ()
    """For a limit of torch's design, what to change in the program."""


class RungResult(Struct, frozen=True):
    """Whether the script passes when it is compiled only down to this rung."""

    rung: Rung
    passes: bool
    failure: str = ""


class Proof(Struct, frozen=True):
    failing: Plan
    passing: Plan
    statement: str


class Replay(Struct, frozen=True):
    """The one call that the search ran on, in place of the whole script."""

    call: str
    """Such as `call 151 of Scorer.forward`."""
    confirmed: bool = False
    """Whether the script itself was then seen to pass under the proof's passing plan."""
    folder: str = ""
    """The folder of the call's capture, if it has one."""
    unfinished: str = ""
    """The message for the user if the script timed out under the passing plan."""
    held: bool = False
    """Whether the probes ran in the job itself, which was held at that call, and not on the capture."""
    traced_only: bool = False
    """Whether they traced the function again, and did not run it."""
    went_on: bool = False
    """Whether the held job was given the cure, and ran to its end with it."""


class Cure(Struct, frozen=True):
    """A change that was seen to make the script pass, or the call that went wrong in it."""

    description: str
    code: str = ""
    """What to put at the top of the program."""
    speed: float | None = None
    """The share of the compiled speed that it keeps."""
    unmeasured: str = ""
    """Why there is no speed."""
    tried_on: str = "the script"

    @property
    def speed_text(self) -> str:
        return self.unmeasured if self.speed is None else f"{self.speed:.0%} of compiled speed"


class Repro(Struct, frozen=True):
    lines: int
    ops: int | None = None
    """How many ops it has. Known only if it was cut from a captured graph."""
    data: str | None = None
    """The file beside it, which holds values from the user's run."""
    fresh: bool = True
    """Whether it was seen to fail compiled, and to pass uncompiled, in fresh processes too."""
    finished: bool = True
    """False if time ran out while it could perhaps still shrink."""


class Diagnosis(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    verdict: Verdict
    summary: str
    stage: Stage | None = None
    culprits: tuple[Culprit, ...] = ()
    probes: int = 0
    failure: Failure | None = None
    ladder: tuple[RungResult, ...] = ()
    proof: Proof | None = None
    workaround: Cure | None = None
    cures: tuple[Cure, ...] = ()
    """The cures besides the workaround, from the narrowest to the widest."""
    repro: Repro | None = None
    against: tuple[Against, ...] = ()
    """How the fault fares in each environment that `--against` named."""
    settings_tried: dict[str, bool] = {}
    """Each setting that was flipped, and whether it was part of a cure."""
    mismatches: tuple[Mismatch, ...] = ()
    """What each fake kernel among the culprits gets wrong."""
    leads: tuple[Mismatch, ...] = ()
    """Mismatches that were not shown to cause anything."""
    coverage: Coverage | None = None
    """How many ops were checked against their fake kernels."""
    tally: Tally | None = None
    """How the script's compiled calls compared with eager."""
    replay: Replay | None = None
    kernels: tuple[KernelError, ...] = ()
    """The error of each generated kernel, in the order they ran."""
    learned: tuple[str, ...] = ()
    """What is known, when there is no proven culprit."""
    advice: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    unavailable: tuple[str, ...] = ()
    """Hooks and settings that do not fit the installed torch, and so were not searched."""
    changes: tuple[FileChange, ...] = ()
    """What the job's first start did to the user's files. No later start leaves a trace in them."""
    starts: int = 0
    """How often the job was started."""
    front_end: FrontEnd = FrontEnd.COMPILE
    """The last way into the compiler that the job took."""
    command: str = "run"
    flags: tuple[str, ...] = ()
    """The options that say how to compare, which the proof needs too."""
    workload: Workload | None = None
    torch: str | None = None
    seconds: float = 0.0

    @property
    def is_only_limits(self) -> bool:
        """Whether every cause is a limit of torch's design, so that there is no bug to report."""
        kinds = {culprit.kind for culprit in self.culprits if culprit.role is Role.CAUSE}
        return kinds == {Kind.LIMIT}
