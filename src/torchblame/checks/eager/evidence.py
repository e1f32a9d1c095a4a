"""What it takes to make one call of a graph again, in another process."""

from collections.abc import Callable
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
