"""A job that has been stopped at the call which went wrong, and what can be asked of it there."""

from enum import Enum

from msgspec import Struct

from torchblame.model.failure import Failure


class HeldCall(Struct, frozen=True, omit_defaults=True):
    id: str
    function: str
    failure: Failure
    call: int | None = None
    """The number of the call, if its graph is held."""
    which: str = ""
    """What tells its graph from the function's other graphs."""
    steps: tuple[str, ...] = ()
    """The names of the ops in its graph."""
    input_bytes: int = 0
    has_frame: bool = False
    """Whether Dynamo can trace the function again. It can while it is compiling it."""
    has_export: bool = False
    """Whether it is of an exported program, which can be made again from its module."""
    is_symbolic: bool = False
    has_backward: bool = False
    """Whether it has a backward pass that the job had not yet come to."""
    can_fork: bool = False
    can_go_on: bool = True
    is_redone: bool = True
    """Whether the job, in going on, makes this call again with the cure."""

    @property
    def has_graph(self) -> bool:
        return self.call is not None

    def __str__(self) -> str:
        name = f"call {self.call} of {self.function}" if self.has_graph else f"the tracing of {self.function}"
        name = f"the export of {self.function}" if self.has_export and not self.has_graph else name
        return f"{name} ({self.which})" if self.which else name


class HeldPart(str, Enum):
    """What a probe of a held call runs."""

    GRAPH = "graph"
    """Compiles the graph again, and calls it on copies."""
    FRAME = "frame"
    """Traces and compiles the function again, and runs nothing. With no compiler in the plan, it runs the function."""
    EXPORT = "export"
    """Exports the module again, takes the same further steps, and calls the result on copies."""
    REST = "rest"
    """Puts the plan into force in the job, which then goes on."""


class HeldProbe(Struct, frozen=True, omit_defaults=True):
    """Stands in for the workload: probes run in the process that holds this call."""

    id: str
    part: HeldPart
    window: tuple[str, ...] = ()
    """If there are any, only these steps are compiled. The others run eagerly."""
    backward: bool = False
    """Whether to add a backward pass, although the job went wrong before its own."""


class HoldLostError(Exception):
    """The job is no longer held. The message says why."""


class NotHeldError(HoldLostError):
    """No probe brought the job down: it was let go, as it has been when a search is resumed."""
