"""What it takes to make one call of a graph again, in this process or in another."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from torchblame.target.compare.copies.snapshots import Snapshot
from torchblame.target.compare.reference.ambient import Ambient
from torchblame.target.compare.reference.backward import Gradients
from torchblame.target.compare.reference.collectives import CollectiveLog, Simulation
from torchblame.target.compare.reference.cuda_graphs import PrivateTrees
from torchblame.target.origins import Graph

_UNTIL_A_REPLAY = 3
"""Under CUDA graphs the first call warms up, the second is recorded, and only the third is a plain replay."""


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
    """The gradients of its results. Empty if it went wrong before its backward, None if that is still to come."""
    collectives: CollectiveLog | None = None
    """What the call sent and received. None for a graph that does not communicate."""

    @contextmanager
    def again(self) -> Iterator[None]:
        """Restores the state around the call for a block, unseen by the program. That includes any backward in it.

        The other ranks see nothing either: on this thread, collectives get the recorded results, or made-up ones.
        """
        alone = Simulation(self.collectives, improvise=True).running() if self.collectives else nullcontext()
        with self.ambient.again(), alone:
            yield

    def copies(self) -> tuple[list[Any], list[Any]]:
        """Returns copies of the call's tensors, and for each the leaf that gets its gradient, or None."""
        return self.snapshot.copies()

    def repeat(self, call: Callable[[list[Any], list[Any]], None]) -> None:
        """Gives `call` what `copies` returns, in the state of `again`: once, or until a replay if it uses CUDA graphs.

        Those are apart from the program's. So `call` must run code that it has compiled itself, the same each time,
        and must keep no result.
        """
        places: dict[int, Any] = {}
        with closing(PrivateTrees()) as trees:
            for _ in range(_UNTIL_A_REPLAY):
                with self.again(), trees.step():
                    call(*self.snapshot.copies(places=places))
                if not trees.are_used:
                    return
