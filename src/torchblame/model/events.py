"""What a probe tells the outside while it runs. Each event is written at once, since the process may die."""

from msgspec import Struct

from torchblame.model.comparison import Tally
from torchblame.model.decision import Decision
from torchblame.model.failure import Failure
from torchblame.model.kernels import KernelError
from torchblame.model.mismatch import Coverage, Mismatch
from torchblame.model.outcome import Flow
from torchblame.model.program import Sample


class _Event(Struct, frozen=True, tag=True):
    pass


class Hooked(_Event, frozen=True):
    """The script called torch.compile."""

    torch: str


class Met(_Event, frozen=True):
    """The compiler came to a decision that is on. A later event for the same id adds to what is known."""

    decision: Decision


class Refused(_Event, frozen=True):
    id: str


class Withdrawn(_Event, frozen=True):
    """What looked like a decision turned out to do nothing."""

    id: str


class GraphSeen(_Event, frozen=True):
    backend: str
    devices: tuple[str, ...]


class Traced(_Event, frozen=True):
    """AOTAutograd took a graph."""


class Compiling(_Event, frozen=True):
    busy: bool


class CompileError(_Event, frozen=True):
    """The compiler raised. The script, or Dynamo, may go on to swallow it."""

    failure: Failure


class Raised(_Event, frozen=True):
    """The process ended with this exception."""

    failure: Failure


class Flowed(_Event, frozen=True):
    flow: Flow


class Mismatched(_Event, frozen=True):
    """A later event for the same op and call site takes its place."""

    mismatch: Mismatch


class Crosschecked(_Event, frozen=True):
    coverage: Coverage


class Compared(_Event, frozen=True):
    """A later event from the same process takes its place."""

    process: int
    tally: Tally


class KernelRan(_Event, frozen=True):
    kernel: KernelError


class Sampled(_Event, frozen=True):
    samples: dict[str, Sample]


class Timed(_Event, frozen=True):
    seconds: float


class FellBack(_Event, frozen=True):
    reason: str


class Void(_Event, frozen=True):
    reason: str


class Unavailable(_Event, frozen=True):
    what: str


class Note(_Event, frozen=True):
    text: str


class Wrote(_Event, frozen=True):
    path: str


class Listened(_Event, frozen=True):
    port: int


class Imported(_Event, frozen=True):
    paths: tuple[str, ...]


Event = (
    Hooked
    | Met
    | Refused
    | Withdrawn
    | GraphSeen
    | Traced
    | Compiling
    | CompileError
    | Raised
    | Flowed
    | Mismatched
    | Crosschecked
    | Compared
    | KernelRan
    | Sampled
    | Timed
    | FellBack
    | Void
    | Unavailable
    | Note
    | Wrote
    | Listened
    | Imported
)
