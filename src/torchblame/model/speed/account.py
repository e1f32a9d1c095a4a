"""What one process of the job notes about its own time. The process changes these as it goes, and stores them whole."""

from enum import Enum

from msgspec import Struct

from torchblame.model.decisions.decision import Decision
from torchblame.model.source import Source
from torchblame.model.speed.ratios import Pair, Ratio


class Observing(Struct, frozen=True):
    """Asks a run for its account."""

    folder: str
    """Where each process puts its own."""
    experiments: bool = True
    """Whether to time eager too, and to look for slow kernels."""
    ends_at: float | None = None
    """The time of day after which the job is ended at its next compiled call."""


class Phase(str, Enum):
    TRACING = "Dynamo"
    AUTOGRAD = "AOTAutograd"
    INDUCTOR = "Inductor"
    BUILDING = "building kernels"
    TUNING = "autotuning"
    RECORDING = "recording CUDA graphs"
    SET_UP = "set-up"
    """What the first compile pays for all: finding out about the CPU, tracing patterns, precompiling headers."""


class Result(str, Enum):
    UNFINISHED = "unfinished"
    COMPILED = "compiled"
    SKIPPED = "skipped"
    OVER_LIMIT = "over the limit"
    ERROR = "error"


class FailedGuard(Struct, frozen=True):
    variable: str
    """As the program would write it. If the guard is on no variable, the guard's own words."""
    check: str
    values: tuple[str, ...] = ()
    """The value that was expected and the one that was found, as far as they are known."""
    source: tuple[Source, ...] = ()
    dynamic_source: str = ""
    """If it is a number or a size, Dynamo's name for it."""
    is_size: bool = False


class Break(Struct, frozen=True):
    reason: str
    source: tuple[Source, ...]
    line: int = 0
    """Where in the traced function itself it is met."""
    context: str = ""
    hints: tuple[str, ...] = ()


class Repetition(Struct, frozen=True):
    """Ops that a graph holds many times over."""

    times: int
    ops: int
    source: tuple[Source, ...]
    block: str = ""
    """The class of the module that is repeated. Empty for a loop that was unrolled."""


class SlowDecision(Struct, frozen=True):
    decision: Decision
    off: tuple[str, ...]
    kernel: str
    kernel_seconds: float
    eager_seconds: float
    """What eager takes for the kernel's ops."""
    gain: Ratio
    """The whole graph's time over its time with these off."""


class Runs(Struct):
    """The runs of one direction of a graph."""

    count: int = 0
    seconds: float = 0.0
    pairs: list[Pair] = []
    """Eager's seconds and the job's own, for the same call."""


class GraphTimes(Struct):
    id: str
    name: str
    backend: str
    ops: int
    forward: Runs
    backward: Runs
    repetitions: list[Repetition] = []
    unmeasured: str = ""
    """Why it was not timed in eager."""
    slow: list[SlowDecision] = []
    doubts: list[SlowDecision] = []
    """Switches that seemed to help, but not beyond the noise."""
    unexamined: str = ""
    recordings: int = 0
    """How often a CUDA graph was recorded for it."""

    @property
    def seconds(self) -> float:
        return self.forward.seconds + self.backward.seconds


class Compile(Struct):
    """Dynamo's work on one frame, and all that came of it."""

    name: str
    source: tuple[Source, ...]
    result: Result = Result.UNFINISHED
    phases: dict[Phase, float] = {}
    guard: FailedGuard | None = None
    """What made it a recompile."""
    receiver: int = 0
    """The address of the module whose method it is."""
    is_resumed: bool = False
    breaks: list[Break] = []
    error: str = ""
    """The error, the limit, or Dynamo's reason for skipping the frame."""
    graphs: list[GraphTimes] = []
    guard_seconds: float = 0.0
    """For one check of its guards."""
    uncached: str = ""
    """Why the cache could not be used."""
    cache_hits: int = 0
    skipped_cuda_graphs: list[str] = []
    eager_samples: dict[int, int] = {}
    """How often the program was seen to run eagerly because of it, by the number of the function that was called."""

    @property
    def title(self) -> str:
        """Its graph's name, which for a decorator's wrapper is that of the module behind it."""
        return self.graphs[0].name if self.graphs and not self.is_resumed else self.name

    @property
    def frame(self) -> tuple[str, tuple[Source, ...]]:
        """The same for all compiles of one function."""
        return self.name, self.source[:1]

    @property
    def seconds(self) -> float:
        """Without the set-up."""
        return sum(seconds for phase, seconds in self.phases.items() if phase is not Phase.SET_UP)

    @property
    def runs(self) -> int:
        return max((graph.forward.count for graph in self.graphs), default=0)


class Bypass(Struct):
    """Time in the original of a compiled function, outside any compiled call."""

    method: str
    """The module's other method that led there, if one did."""
    source: tuple[Source, ...]
    seconds: float = 0.0
    calls_forward: bool = True
    """If not, the method calls submodules itself."""


class Function(Struct):
    """All that one line of the program hands to torch.compile under one name."""

    name: str
    source: tuple[Source, ...]
    number: int = 0
    calls: int = 0
    runs_graphs: bool = False
    """They may have been compiled for another, of the same code."""
    seconds: float = 0.0
    """In its calls, but not in a graph or in the compiler."""
    samples: int = 0
    """How often the program was seen to be in that time."""
    steps: dict[int, float] = {}
    """For a sample of calls, by number: the seconds from its start to the next one's, if nothing compiled between."""
    compiles: list[Compile] = []
    bypasses: dict[str, Bypass] = {}
    switched_off: str = ""
    """The setting that kept Dynamo from its latest call."""

    @property
    def graphs(self) -> list[GraphTimes]:
        return [graph for each in self.compiles for graph in each.graphs]


class Account(Struct):
    rank: int | None = None
    ranks: int = 1
    seconds: float = 0.0
    """Since the first call of torch.compile."""
    own_seconds: float = 0.0
    """Of those, what torchblame's experiments took."""
    functions: list[Function] = []
    was_ended: bool = False
    """Whether the budget ended the job."""
    is_whole: bool = False
    """Whether it has all the calls: the job came to its end, and none was made in a fork."""
    notes: list[str] = []

    @property
    def compiles(self) -> list[Compile]:
        return [each for function in self.functions for each in function.compiles]

    @property
    def compile_seconds(self) -> float:
        return sum(sum(each.phases.values()) for each in self.compiles)

    @property
    def running_seconds(self) -> float:
        """What the job took for everything but compiling."""
        return max(self.seconds - self.own_seconds - self.compile_seconds, 0.0)
