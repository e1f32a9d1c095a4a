"""The result of `torchblame slow`, as it is stored in diagnosis.json."""

from enum import Enum

from msgspec import Struct

from torchblame.model.diagnosis import Verdict
from torchblame.model.files.changes import FileChange
from torchblame.model.source import Source
from torchblame.model.speed.account import Phase
from torchblame.model.speed.ratios import Ratio
from torchblame.model.workload import Workload

FORMAT = 1
RECOMPILE, GRAPH_BREAK, NOT_COMPILED, COMPILE_TIME = "recompile", "graph_break", "not_compiled", "compile_time"


class Basis(str, Enum):
    """How a cost is known."""

    MEASURED = "measured"
    ESTIMATED = "estimated"
    """A measured time, shared out by a count."""
    AT_MOST = "at most"
    """The time of code that ran eagerly. Compiled, it would still take some."""
    UNKNOWN = "unknown"


class Switch(Struct, frozen=True):
    """A change that needs no edit of the program."""

    description: str
    statements: tuple[str, ...] = ()
    imports: tuple[str, ...] = ()
    off: tuple[str, ...] = ()
    """The ids of decisions to switch off."""


class Cost(Struct, frozen=True):
    kind: str
    """`recompile`, `graph_break`, `not_compiled`, `compile_time`, or a kind of decision."""
    name: str
    seconds: float
    """What it costs this job."""
    source: tuple[Source, ...] = ()
    ops: tuple[str, ...] = ()
    basis: Basis = Basis.MEASURED
    function: str = ""
    details: tuple[str, ...] = ()
    edit: str = ""
    """What to change in the program. It has not been tried."""
    switch: Switch | None = None
    tried: str = ""
    """What came of trying the switch."""
    is_cured: bool = False


class Spending(Struct, frozen=True):
    """The seconds that went into one compiled function."""

    name: str
    source: tuple[Source, ...]
    calls: int
    compiles: int
    compiling: dict[Phase, float]
    graphs: float
    """In compiled code, forward and backward."""
    between: float
    """In its calls but in no graph: guards, and whatever ran eagerly."""
    bypassed: float = 0.0
    """In its original, outside any compiled call."""


class Payoff(Struct, frozen=True):
    speed: Ratio
    """Eager's time for the calls, over their time."""
    saved: float
    """In seconds, over the whole job."""
    calls: int
    """Of the function that is called most."""
    break_even: int | None
    """After how many of those calls compiling is earned back. None if the calls are not known to be faster."""


class Workaround(Struct, frozen=True):
    description: str
    code: str
    gain: str
    tried_on: str


class SpeedDiagnosis(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    verdict: Verdict
    summary: str
    stage: None = None
    culprits: tuple[Cost, ...] = ()
    """The dearest comes first."""
    minor: tuple[Cost, ...] = ()
    """What was seen too, and costs too little to matter."""
    probes: int = 0
    """How often the job was started."""
    payoff: Payoff | None = None
    spending: tuple[Spending, ...] = ()
    job_seconds: float = 0.0
    """From the first call of torch.compile to the end, less torchblame's own experiments."""
    workaround: Workaround | None = None
    advice: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    changes: tuple[FileChange, ...] = ()
    command: str = "slow"
    workload: Workload | None = None
    torch: str | None = None
    seconds: float = 0.0
