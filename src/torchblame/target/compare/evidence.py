"""What it takes to make one call of a graph again, in this process or in another."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from torchblame.target.compare.copies.snapshots import Snapshot
from torchblame.target.compare.reference.ambient import Ambient
from torchblame.target.compare.reference.backward import Gradients
from torchblame.target.compare.reference.collectives import Log, Simulation
from torchblame.target.origins import Graph


@dataclass(frozen=True)
class TracedModule:
    graph: Graph
    gm: Any
    arguments: Callable[[list[Any]], list[Any]]
    """Puts tensors in their places among the other arguments of the call."""


@dataclass(frozen=True)
class Evidence:
    traced: TracedModule
    call: int
    snapshot: Snapshot
    ambient: Ambient
    incoming: Gradients | None
    """Empty for a call that went wrong before its backward pass. None if that pass is still to come."""
    collectives: Log | None = None
    """None for a graph that does not communicate."""

    @contextmanager
    def again(self) -> Iterator[None]:
        """Brings back the state around the call. The program sees nothing of what runs inside, backward included.

        Nor do the other ranks: on this thread, collectives are answered from what the call got, or else made up.
        """
        alone = Simulation(self.collectives, improvise=True).running() if self.collectives else nullcontext()
        with self.ambient.again(), alone:
            yield

    def copies(self) -> tuple[list[Any], list[Any]]:
        """The call's tensors in memory of their own, and for each the leaf that gets its gradient, or None."""
        return self.snapshot.copies()
