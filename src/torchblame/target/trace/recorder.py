"""Where the recording hooks learn what is being compiled, and leave what they saw."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

from torchblame.debug_log import swallowed, swallowing
from torchblame.model.trace import OpKind, Part, Trace, TracedGraph, stored
from torchblame.target import origins
from torchblame.target.failures import describe, is_control_flow

Hooks = Iterator[tuple[str, AbstractContextManager[None]]]
"""What each hook records, and the hook. One that does not fit this torch costs only its own part of the trace."""


@dataclass
class RecordedGraph:
    """One graph of Dynamo's, for as long as anything made from it may yet be compiled."""

    origins: origins.Graph
    output: Callable[[], Any]
    """Gives Dynamo's record of the frame, while that is being compiled."""
    inputs: dict[str, tuple[str, OpKind]] = field(default_factory=dict)
    """For each input of AOTAutograd's graphs, what the user's code calls it and whether it is a parameter."""
    awaited: tuple[str, str | None] | None = None
    """The forward and backward parts that AOTAutograd has just made, until Inductor takes them up."""
    _parts: Counter[str] = field(default_factory=Counter)

    def new_part(self, direction: str) -> str:
        self._parts[direction] += 1
        return direction if self._parts[direction] == 1 else f"{direction}~{self._parts[direction] - 1}"


class _InProgress(threading.local):
    subject: RecordedGraph | None = None
    part: str | None = None


class Recorder:
    def __init__(self, send: Callable[[bytes], None]) -> None:
        self._send = send
        self._position = _InProgress()

    @property
    def subject(self) -> RecordedGraph | None:
        """The graph that is being compiled. Where there is none, nothing is recorded."""
        return self._position.subject

    @property
    def part(self) -> str | None:
        """The part that Inductor is working on."""
        return self._position.part

    @contextmanager
    def within(self, subject: RecordedGraph | None, part: str | None = None) -> Iterator[None]:
        """An exception that passes through is recorded as the end of the graph."""
        position = self._position
        before = position.subject, position.part
        position.subject, position.part = subject, part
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
        finally:
            position.subject, position.part = before

    @contextmanager
    def guard(self, what: str) -> Iterator[None]:
        """All recording happens inside this, and none of torch's own work does."""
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

    def of_part(self, name: str | None, **fields: Any) -> None:
        if name is not None:
            self.of_graph(parts=(Part(name, **fields),))
