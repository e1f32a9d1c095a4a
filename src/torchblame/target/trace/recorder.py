"""Tracks what is being compiled, and sends what the recording hooks saw."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torchblame.debug_log import swallowed, swallowing
from torchblame.model.trace import OpKind, Part, Trace, TracedGraph, stored
from torchblame.target import origins
from torchblame.target.failures import describe, is_control_flow
from torchblame.target.patching import Patch, assigned, resolve

Hooks = Iterator[tuple[str, Patch]]
"""What each hook records, and the hook. One that does not fit this torch costs only its own part of the trace."""


@dataclass
class RecordedGraph:
    """One graph of Dynamo's, for as long as anything made from it may yet be compiled."""

    origins: origins.Graph
    output: Callable[[], Any]
    """Returns Dynamo's `OutputGraph` for the frame, while that is being compiled."""
    inputs: dict[str, tuple[str, OpKind]] = field(default_factory=dict)
    """For each input of AOTAutograd's graphs, what the user's code calls it and whether it is a parameter."""
    awaited: tuple[str, str | None] | None = None
    """The forward and backward parts that AOTAutograd has just made, until Inductor takes them up."""
    has_stale_dtypes: bool = False
    """Whether a pass has changed a dtype, and left the fake tensors as they were."""
    _parts: Counter[str] = field(default_factory=Counter)

    def new_part(self, direction: str) -> str:
        return origins.numbered(direction, self._parts)


class Recorder(threading.local):
    subject: RecordedGraph | None = None
    """The graph that this thread is compiling. Where there is none, nothing is recorded."""
    part: str | None = None
    """The part that Inductor is working on."""
    in_pass: bool = False
    """Whether a pass is running. Any that it runs in turn is counted as part of it."""

    def __init__(self, send: Callable[[bytes], None]) -> None:
        self._send = send

    @contextmanager
    def within(self, subject: RecordedGraph | None, part: str | None = None) -> Iterator[None]:
        """Sets the graph and part at hand. An exception that passes through is recorded as the end of the graph."""
        with assigned(self, subject=subject, part=part):
            try:
                yield
            except Exception as error:
                if subject is not None:
                    with self.guard("a compile error"):
                        if is_control_flow(error):
                            self.of_graph(discarded=True)
                        else:
                            self.of_graph(failure=describe(error, compiling=True))
                raise

    @contextmanager
    def guard(self, what: str) -> Iterator[None]:
        """Turns an error in the block into a note in the trace. All recording goes inside it, and no work of torch."""
        try:
            yield
        except Exception as error:
            swallowed("recording a trace")
            with swallowing("noting that the recording failed"):
                where = f" of {self.subject.origins.name}" if self.subject else ""
                headline = str(error).partition("\n")[0][:300].encode(errors="replace").decode()
                self.send(Trace(notes=(f"Could not record {what}{where}: {type(error).__name__}: {headline}",)))

    def send(self, piece: Trace) -> None:
        self._send(stored(piece))

    def of_graph(self, **fields: Any) -> None:
        assert self.subject is not None
        self.send(Trace(graphs=(TracedGraph(self.subject.origins.id, os.getpid(), **fields),)))

    def of_part(self, name: str, **fields: Any) -> None:
        self.of_graph(parts=(Part(name, **fields),))

    def of_lowering(self, lowering: Any = None, **fields: Any) -> None:
        """Records fields of the part that a `GraphLowering` stands for, by default the current one.

        Each branch of torch.cond and the like is a part of its own. A graph that autotuning only tries out is none.
        """
        lowering = resolve("torch._inductor.virtualized:V.graph") if lowering is None else lowering
        if not lowering.name:
            self.of_part(str(self.part), **fields)
        elif isinstance(lowering, resolve("torch._inductor.graph:SubgraphLowering")):
            self.of_part(f"{self.part}/{lowering.name}", **fields)
