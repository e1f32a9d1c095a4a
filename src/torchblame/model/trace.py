"""What the compiler did, as it is stored in trace.json.

The recorder sends each thing as soon as it is known, since the process may die. Each piece is itself a trace, with
most fields left empty, and `assembled` lays the pieces over one another.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from enum import Enum
from typing import Any, TypeVar

import msgspec
from msgspec import Struct, structs

from torchblame.model.decisions.plan import Plan
from torchblame.model.errors import UsageError
from torchblame.model.failure import Failure
from torchblame.model.formats import refuse_newer
from torchblame.model.source import Source
from torchblame.model.workload import Workload

FORMAT = 1


class OpKind(str, Enum):
    CALL = "call"
    INPUT = "input"
    PARAMETER = "parameter"
    """An input that is a module's parameter or buffer, or a constant."""
    OUTPUT = "output"


class Op(Struct, frozen=True, omit_defaults=True):
    """One node of an FX graph."""

    name: str
    target: str
    """The op that is called. For an input, what the user's code calls it."""
    kind: OpKind = OpKind.CALL
    arguments: str = ""
    inputs: tuple[str, ...] = ()
    value: str = ""
    """Its type and shape, such as `f32[s0, 16]`."""
    place: int | None = None
    """An index into the `places` of its graph."""
    origin: str | None = None
    """The op in Dynamo's graph that it came from."""


class FxGraph(Struct, frozen=True, omit_defaults=True):
    ops: tuple[Op, ...] = ()
    places: tuple[tuple[Source, ...], ...] = ()
    """Where the ops come from: an innermost line, and then the user's line that leads there."""
    readable: str = ""
    """The graph as torch prints it."""

    def sources(self, op: Op) -> tuple[Source, ...]:
        return () if op.place is None else self.places[op.place]


class Pass(Struct, frozen=True, omit_defaults=True):
    """One run of a pass. `before` and `after` hold the ops that it touched, and their neighbours."""

    name: str
    phase: str
    part: str | None = None
    touched: tuple[str, ...] = ()
    before: FxGraph = FxGraph()
    after: FxGraph = FxGraph()
    finished: bool = True


class NodeKind(str, Enum):
    PLAIN = "plain"
    FUSED = "fused"
    OUTER_LOOP = "outer_loop"
    FOREACH = "foreach"
    TEMPLATE = "template"
    EXTERN = "extern"
    NOP = "nop"
    UNKNOWN = "unknown"


class Buffer(Struct, frozen=True, omit_defaults=True):
    name: str
    value: str = ""


class Node(Struct, frozen=True, omit_defaults=True):
    """A scheduler node. One that has members has no ops and no buffers of its own, and so no shape."""

    name: str
    kind: NodeKind
    type: str
    """Its class in torch."""
    members: tuple["Node", ...] = ()
    ops: tuple[str, ...] = ()
    """The post-grad ops that it computes: the one that it stands for, then those inlined into it."""
    reads: tuple[str, ...] = ()
    writes: tuple[Buffer, ...] = ()
    reduction: bool = False

    def leaves(self) -> Iterator["Node"]:
        if not self.members:
            yield self
        for member in self.members:
            yield from member.leaves()


class Schedule(Struct, frozen=True, omit_defaults=True):
    nodes: tuple[Node, ...] = ()
    readable: str = ""


class Kernel(Struct, frozen=True, omit_defaults=True):
    """One launch. Launches of the same code have the same name."""

    name: str
    nodes: tuple[str, ...]
    """The leaves of the schedule that it runs."""
    language: str = ""
    """`cpp` or `triton`. An extern kernel has no language and no code."""
    code: str = ""


class Part(Struct, frozen=True, omit_defaults=True):
    """One ATen graph on its way to code. A stage that was never reached is None."""

    name: str
    """`forward` or `backward`, with `~1` for a second of its kind and `/NAME` for a subgraph."""
    aot: FxGraph | None = None
    post_grad: FxGraph | None = None
    pre_fusion: Schedule | None = None
    post_fusion: Schedule | None = None
    kernels: tuple[Kernel, ...] = ()
    code: str = ""


class TracedGraph(Struct, frozen=True, omit_defaults=True):
    """One graph of Dynamo's, and all that was made from it."""

    id: str
    process: int = 0
    function: str = ""
    source: tuple[Source, ...] = ()
    backend: str = ""
    dynamo: FxGraph | None = None
    joint: FxGraph | None = None
    passes: tuple[Pass, ...] = ()
    parts: tuple[Part, ...] = ()
    failure: Failure | None = None
    discarded: bool = False
    """Whether Dynamo threw it away, to trace the function again or to run it eagerly."""


class Interruption(Struct, frozen=True, omit_defaults=True):
    """A graph break or a recompile."""

    function: str
    reason: str
    source: tuple[Source, ...] = ()
    is_torchs: bool = False
    """Whether it lies in torch's own Python, such as an optimizer's. Its first source line is then torch's."""

    @property
    def headline(self) -> str:
        """The line of the reason that tells breaks apart. Dynamo's first line only says what it did about one."""
        _, found, explanation = self.reason.partition("Explanation:")
        line = (explanation if found else self.reason).strip().partition("\n")[0]
        if self.is_torchs:
            return "torch's own code breaks the graph here" + ("" if "User-inserted" in line else f": {line}")
        return line


class Trace(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    torch: str | None = None
    workload: Workload | None = None
    plan: Plan | None = None
    """The plan that was in force, if it switched anything off."""
    failure: Failure | None = None
    graphs: tuple[TracedGraph, ...] = ()
    breaks: tuple[Interruption, ...] = ()
    recompiles: tuple[Interruption, ...] = ()
    notes: tuple[str, ...] = ()


def stored(trace: Trace) -> bytes:
    return msgspec.json.encode(trace) + b"\n"


def load(content: bytes) -> Trace:
    try:
        refuse_newer(content, FORMAT, "this trace")
        return msgspec.json.decode(content, type=Trace)
    except msgspec.DecodeError as error:
        raise UsageError(f"this is not a trace: {error}.") from error


def assembled(pieces: Iterable[bytes]) -> Trace:
    trace = Trace()
    for piece in pieces:
        with suppress(UsageError):  # The process may have died in the middle of a piece.
            trace = _overlaid(trace, load(piece))
    return structs.replace(trace, notes=tuple(dict.fromkeys(trace.notes)))


_Layered = TypeVar("_Layered", Trace, TracedGraph, Part)
_IDENTITIES: dict[str, Callable[[Any], Hashable]] = {
    "graphs": lambda graph: (graph.process, graph.id),
    "parts": lambda part: part.name,
}


def _overlaid(below: _Layered, above: _Layered) -> _Layered:
    """Merges two pieces: graphs and parts by identity, other tuples end to end, and any other set field wins."""
    changes = {}
    for name in above.__struct_fields__:
        old, new = getattr(below, name), getattr(above, name)
        if identity := _IDENTITIES.get(name):
            known = {identity(item): item for item in old}
            for item in new:
                key = identity(item)
                known[key] = _overlaid(known[key], item) if key in known else item
            changes[name] = tuple(known.values())
        elif new:
            changes[name] = old + new if isinstance(new, tuple) else new
    return structs.replace(below, **changes)
