"""Ways to stop the compiler relying on what one op's fake kernel or schema says. Each is a switch in a plan."""

import os
from dataclasses import dataclass
from enum import Enum

from torchblame.model.decisions.decision import decision_id
from torchblame.model.decisions.kinds import Kind
from torchblame.model.source import Source


class RemedyKind(str, Enum):
    CONFORM = "conform"
    """The real output is copied into the layout that was promised."""
    SPLIT = "split"
    """The op runs eagerly, and what follows is still compiled against the promise."""
    BREAK = "break"
    """Dynamo breaks the graph at the op, and what follows is compiled against the real output."""


@dataclass(frozen=True)
class Remedy:
    how: RemedyKind
    op: str
    place: str = ""
    """`file:line`, or `lasting_place` of it. It is empty for a remedy that applies to every call."""

    @property
    def id(self) -> str:
        return decision_id(Kind.FAKE_KERNEL, self.how.value, self.op, self.place)

    def covers(self, op: str, source: Source) -> bool:
        """Whether it applies to an op of Dynamo's graph. A built-in op may hide inside any call on its line."""
        built_in = self.op.startswith(("aten.", "prims."))
        is_here = self.place in (f"{source.file}:{source.line}", lasting_place(source))
        return is_here and (built_in or self.op in (op, f"{op}.default") or self.op.startswith(f"{op}."))


def declared_write(kernel: str, argument: str) -> str:
    """Returns the switch that declares an argument of a user's Triton kernel written."""
    return decision_id(Kind.TRITON_KERNEL, kernel, "read-only", argument)


def lasting_place(source: Source) -> str:
    """Names a line by its text, which stays the same when the line moves."""
    return f"{os.path.basename(source.file)}: {source.text}"


def remedies_in(ids: tuple[str, ...], how: RemedyKind) -> list[Remedy]:
    prefix = decision_id(Kind.FAKE_KERNEL, how.value, "")
    return [Remedy(how, *id.removeprefix(prefix).split("/", 1)) for id in ids if id.startswith(prefix)]
