"""What is compared, and one run of it on copies."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from torchblame.target.compare.copies.snapshots import is_pinned
from torchblame.target.compare.copies.wrappers import gradient_for
from torchblame.target.compare.evidence import TracedModule
from torchblame.target.compare.judging.noise import UsualNoise
from torchblame.target.compare.reference.collectives import Simulation

Flat = Callable[[list[Any]], list[Any]]
"""Takes the tensors among a call's inputs, and gives the leaves of its output."""


@dataclass
class Subject:
    """What is known about a graph or a callable across all its calls."""

    name: str
    dtypes: set[Any] = field(default_factory=set)
    """The dtypes that it computes in. If they are not known, the first eager run is watched for them."""
    whole_storage: bool = True
    may_view_or_copy: bool = True
    """Whether some op is free to return either its input's memory or a copy."""
    multiplies: bool = True
    convolves: bool = True
    communicates: bool = False
    """Whether its runs need the other ranks simulated."""
    runs_others_python: bool = True
    """Whether it may draw from Python's or NumPy's generator."""
    scalars: float = 0.0
    """How far the Python floats that compiled code computes with may be from eager's."""
    true_offsets: bool = False
    """Whether a decomposition may write the storage offset of an input into the graph."""
    read_only: set[int] = field(default_factory=set)
    """The indices of the tensors that eager is known not to write to, nor the program before their backward."""
    may_borrow: bool = False
    """Set once a call of the compiled code has finished with all its inputs copied, so later ones may borrow."""
    streams_differ: bool = False
    """Set once the compiled code has been seen to draw other random numbers than eager."""
    draws_due: float = 0
    """The call from which its own random numbers are to be held against eager's. Infinite once they have been."""
    slopes_compared: bool = False
    """Set once its own gradients have been checked by finite differences."""
    replays_draw_alike: bool = False
    """Set once its CUDA graph has been seen to draw what its kernels draw when they are launched one by one."""
    noise: UsualNoise = field(default_factory=UsualNoise)
    waiting: deque[Any] = field(default_factory=deque)
    """Weak references to the hooks of calls whose backward has not run."""


@dataclass(frozen=True)
class Inputs:
    """The tensors of one call, and ways to make the same call on others."""

    tensors: list[Any]
    names: Sequence[str]
    eager: Flat
    compiled: Flat | None = None
    twin: Flat | None = None
    """The graph compiled with `fallback_random`. If there is one, it is compared in place of the program's own call."""
    traced: TracedModule | None = None
    arguments: Callable[[list[Any]], list[Any]] | None = None
    """For a graph: puts tensors in their places among its other arguments."""


@dataclass(frozen=True)
class Run:
    outputs: list[Any]
    inputs: list[Any]
    """The input tensors as the call left them."""
    leaves: Sequence[Any] = ()
    ranks: Simulation | None = None

    @classmethod
    def on_copies(cls, function: Flat, copies: tuple[list[Any], list[Any]], ranks: Simulation | None = None) -> "Run":
        tensors, leaves = copies
        with ranks.running() if ranks else nullcontext():
            outputs = function(tensors)
        _await_transfers([*outputs, *tensors])
        return cls(outputs, tensors, leaves, ranks)

    @property
    def results(self) -> list[Any]:
        return [*self.outputs, *self.inputs]

    def gradients(self, incoming: dict[int, Any], wanted: Sequence[int]) -> list[Any]:
        """Returns the gradients of the wanted inputs, given those of the results. None for an input that gets none."""
        results = self.results
        roots = [index for index in incoming if results[index].requires_grad]
        if not roots or not wanted:
            return [None] * len(wanted)
        given = [gradient_for(results[index], incoming[index]) for index in roots]
        leaves = [self.leaves[index] for index in wanted]
        with self.ranks.running() if self.ranks else nullcontext():
            return list(torch.autograd.grad([results[index] for index in roots], leaves, given, allow_unused=True))


def _await_transfers(values: list[Any]) -> None:
    """Waits for the current stream if a value is in pinned memory, which a non-blocking copy may still be filling."""
    if torch.cuda.is_initialized() and any(isinstance(x, torch.Tensor) and is_pinned(x) for x in values):
        torch.cuda.current_stream().synchronize()


def leaves_of(value: Any) -> list[Any]:
    """Flattens nested lists and tuples."""
    if not isinstance(value, (list, tuple)):
        return [value]
    return [leaf for item in value for leaf in leaves_of(item)]
