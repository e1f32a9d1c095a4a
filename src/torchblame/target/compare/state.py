"""What is kept of one compiled call, and how to run a function on its inputs again."""

from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from torchblame.model.checks.comparison import Difference, DifferenceKind, Judgement, Value
from torchblame.model.checks.tolerances import Precision
from torchblame.target.compare.copies.heap import release_free_memory
from torchblame.target.compare.copies.snapshots import Snapshot
from torchblame.target.compare.evidence import Evidence
from torchblame.target.compare.judging.distance import precision_of
from torchblame.target.compare.ledger import CallResult, Ledger, has_fault
from torchblame.target.compare.reference.ambient import Ambient, accelerators_of
from torchblame.target.compare.reference.backward import Gradients
from torchblame.target.compare.reference.collectives import CollectiveLog, Simulation
from torchblame.target.compare.reference.cuda_graphs import in_their_pool
from torchblame.target.compare.subject import Flat, Inputs, Run, Subject
from torchblame.target.compare.trials import economies
from torchblame.target.compare.trials.float64 import Float64
from torchblame.target.compare.trials.recording import RandomDraws
from torchblame.target.compare.trials.reduced import reduced_dtypes


class ComparedCall:
    """The saved state of one call. The program's autograd graph holds it, so it must hold no program tensor."""

    def __init__(self, ledger: Ledger, subject: Subject, number: int, inputs: Inputs) -> None:
        self.ledger, self.subject, self.number = ledger, subject, number
        self.snapshot = Snapshot(
            inputs.tensors,
            whole_storage=subject.whole_storage,
            true_offsets=subject.true_offsets,
            read_only=subject.read_only and subject.read_only - in_their_pool(inputs.tensors),
            cautious=not subject.may_borrow,
        )
        self.ambient = Ambient.now(accelerators_of(inputs.tensors))
        self.inputs = replace(inputs, tensors=[])
        self.dtypes = self.ambient.autocast_dtypes | self.snapshot.dtypes
        self.log = CollectiveLog() if subject.communicates else None
        devices = {tensor.device.type for tensor in inputs.tensors if tensor.dtype is torch.float32}
        reduced = reduced_dtypes(devices, multiplies=subject.multiplies, convolves=subject.convolves)
        self.dtypes |= reduced
        self.products = max((torch.finfo(dtype).eps for dtype in reduced), default=0.0)
        """The epsilon at which float32 matrices may be multiplied, if that is coarser than their own."""
        self.drew = self.awaits_backward = False
        self.waiting: list[Run] = []
        """The twin's run, if there is one, and the eager run, until their backward."""

    def evidence(self, incoming: Gradients | None) -> Evidence | None:
        traced = self.inputs.traced
        return Evidence(traced, self.number, self.snapshot, self.ambient, incoming, self.log) if traced else None

    def trim_heap(self, outcome: CallResult) -> None:
        """Returns freed memory to the system before a fault is reported, since handling the fault may need it."""
        if self.snapshot.is_large and has_fault(outcome):
            release_free_memory()

    @cached_property
    def precision(self) -> Precision:
        return precision_of(self.dtypes | self.subject.dtypes)

    def same_draws(self) -> bool:
        """Whether compiled and eager draw the same numbers. Even from one seed, the order may differ or a draw go."""
        compiled = self.inputs.twin or self.inputs.compiled
        if compiled is None:
            return False
        mine, theirs = RandomDraws(self.ambient.devices), RandomDraws(self.ambient.devices)
        self.run(compiled, mine)
        self.run(self.inputs.eager, theirs)
        self.subject.streams_differ = not (theirs.draws and mine.same_as(theirs))
        return not self.subject.streams_differ

    def results_of(self, function: Flat, mode: Any, places: list[int]) -> list[Any]:
        results = self.run(function, mode).results
        return [results[place] for place in places]

    def run(self, function: Flat, mode: Any = None) -> Run:
        if mode and self.snapshot.is_large:
            release_free_memory()
        wide = isinstance(mode, Float64)
        way = mode.recording.economy if wide else economies.NONE
        if way is not economies.NONE and self.snapshot.has_parts:
            raise TypeError("a wrapper subclass can be rebuilt only in float64, and on its own device")
        if way.device:
            economies.need_host_memory(8 * self.snapshot.nbytes)  # Halves grow fourfold, and have gradients.
        with self.ambient.again():
            copies = self.snapshot.copies(
                wide=wide, floats=way.floats, device=way.device, lend=function is self.inputs.eager
            )
            with mode or nullcontext():
                return Run.on_copies(function, copies, self.ranks())

    def ranks(self) -> Simulation | None:
        return Simulation(self.log) if self.log else None

    def difference(self, value: Value, aspect: DifferenceKind, judgement: Judgement, **figures: Any) -> Difference:
        return Difference(self.subject.name, self.number, value, aspect, judgement, **figures)
