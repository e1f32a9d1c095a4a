"""What a probe tells the outside while it runs. Each event is written at once, since the process may die."""

from functools import reduce
from operator import or_

from msgspec import Struct
from msgspec.json import Decoder

from torchblame.model.checks.comparison import Tally
from torchblame.model.checks.kernels import KernelError
from torchblame.model.checks.mismatch import Coverage, Mismatch
from torchblame.model.decisions.decision import Decision
from torchblame.model.decisions.plan import FatalCall
from torchblame.model.failure import Failure
from torchblame.model.front_ends import FrontEnd
from torchblame.model.programs.program import Sample
from torchblame.model.protocol.held import HeldCall
from torchblame.model.protocol.outcome import Flow, Foreign, Shortage


class Event(Struct, frozen=True, tag=True):
    pass


class Ranked(Event, frozen=True):
    """This process is one rank of a job."""

    rank: int


class Hooked(Event, frozen=True):
    """The script called torch.compile, or came to another way into the compiler."""

    torch: str


class Entered(Event, frozen=True):
    front_end: FrontEnd


class Loaded(Event, frozen=True):
    foreign: Foreign


class Doubt(Event, frozen=True):
    """Why this run may fail through export's doing or its stand-in's, although the plan does without export."""

    reason: str
    advice: str
    uncompared: str = ""
    """What the script has made whose calls are not compared."""


class Met(Event, frozen=True):
    """The compiler came to a decision that is on. A later event for the same id adds to what is known."""

    decision: Decision


class Refused(Event, frozen=True):
    id: str


class Withdrawn(Event, frozen=True):
    """What looked like a decision turned out to do nothing."""

    id: str


class GraphSeen(Event, frozen=True):
    backend: str
    devices: tuple[str, ...]
    gpus: int = 0
    """One more than the highest index of a GPU among its inputs."""


class Traced(Event, frozen=True):
    """AOTAutograd took a graph."""


class Compiling(Event, frozen=True):
    busy: bool


class CompileError(Event, frozen=True):
    """The compiler raised. The script, or Dynamo, may go on to swallow it."""

    failure: Failure


class Raised(Event, frozen=True):
    """The process ended with this exception."""

    failure: Failure
    at: float = 0.0
    secondhand: bool = False
    """Whether it may only say that another process has gone."""


class Faulted(Event, frozen=True):
    """A kernel has faulted on the GPU. However the process ends from here on, that is its failure."""

    failure: Failure
    call: FatalCall | None = None


class RankEnded(Event, frozen=True):
    """What the launcher of a job saw."""

    rank: int
    status: int


class Waiting(Event, frozen=True):
    """When the probe's time was up, this rank was waiting for the others."""


class Noticed(Event, frozen=True):
    """A compiled call has just gone wrong."""

    failure: Failure
    may_be_caught: bool = False


class Departed(Event, frozen=True):
    """The program has been given something that eager would not give it. If it passes even so, this is its failure."""

    failure: Failure


class Holding(Event, frozen=True):
    """This process has stopped at that call, and waits for probes."""

    call: HeldCall


class WentOn(Event, frozen=True):
    """This process has been given a cure. What went wrong before no longer counts."""


class Sufficed(Event, frozen=True):
    """The process got as far as its plan asks, and ends itself."""


class Flowed(Event, frozen=True):
    flow: Flow


class Mismatched(Event, frozen=True):
    """A later event for the same op and call site takes its place."""

    mismatch: Mismatch


class Crosschecked(Event, frozen=True):
    coverage: Coverage


class Compared(Event, frozen=True):
    """A later event from the same process takes its place."""

    process: int
    tally: Tally


class KernelRan(Event, frozen=True):
    kernel: KernelError


class Sampled(Event, frozen=True):
    samples: dict[str, Sample]


class Timed(Event, frozen=True):
    seconds: float
    was_busy: bool = False
    """Whether other programs used cores that it needed."""


RECOMPILE_LIMIT = "Dynamo hit its recompile limit"


class FellBack(Event, frozen=True):
    reason: str


class Void(Event, frozen=True):
    reason: str


class Unavailable(Event, frozen=True):
    what: str
    is_setting: bool = False


class RanOut(Event, frozen=True):
    """An error that has been reported says that there is too little of something."""

    shortage: Shortage


class Note(Event, frozen=True):
    text: str


class Wrote(Event, frozen=True):
    path: str


class Read(Event, frozen=True):
    path: str


class Listened(Event, frozen=True):
    port: int


class Connected(Event, frozen=True):
    pass


class SetEnvironment(Event, frozen=True):
    """The script set a variable before it imported torch."""


class Imported(Event, frozen=True):
    paths: tuple[str, ...]


DECODER: Decoder[Event] = Decoder(reduce(or_, Event.__subclasses__()))
