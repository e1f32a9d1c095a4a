"""What it takes to make one call of a graph again, in this process or in another."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torchblame.compiler.origins import Graph
from torchblame.compiler.reference.ambient import Ambient
from torchblame.compiler.reference.backward import Gradients
from torchblame.compiler.reference.snapshots import Snapshot


@dataclass(frozen=True)
class Traced:
    graph: Graph
    gm: Any
    arguments: Callable[[list[Any]], list[Any]]
    """Puts tensors in their places among the other arguments of the call."""


@dataclass(frozen=True)
class Evidence:
    traced: Traced
    call: int
    snapshot: Snapshot
    ambient: Ambient
    incoming: Gradients | None
    """Empty for a call that went wrong before its backward pass. None if that pass is still to come."""

    def again(self) -> AbstractContextManager[None]:
        """Brings back the state around the call. The program sees nothing of what runs inside, backward included."""
        return self.ambient.again()

    def copies(self) -> tuple[list[Any], list[Any]]:
        """The call's tensors in memory of their own, and for each the leaf that gets its gradient, or None."""
        return self.snapshot.copies()
