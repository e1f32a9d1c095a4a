"""Charges each moment of a thread to the innermost thing that it is doing."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

from torchblame.model.speed.account import Account, Compile, Function, GraphTimes, Phase
from torchblame.target.errors import device

_ALL_UNTIL, _THEN_EVERY = 8, 17
"""A call on a GPU is timed by waiting for it, so only some are. A prime does not fall in with the job's own cycles."""


class Span:
    """A call of a compiled function, a run of a graph, a phase of a compile, or torchblame's own work."""

    __slots__ = ("compile", "function", "graph", "inner", "phase", "started", "weight")

    def __init__(
        self,
        function: Function | None = None,
        compile: Compile | None = None,
        graph: GraphTimes | None = None,
        phase: Phase | None = None,
        weight: int = 1,
    ) -> None:
        self.function, self.compile, self.graph, self.phase = function, compile, graph, phase
        self.weight = weight
        """How many like it this one stands for. With 0 it is not timed."""
        self.started = self.inner = 0.0

    @property
    def is_call(self) -> bool:
        return self.function is not None and self.compile is None

    @property
    def is_own(self) -> bool:
        return self.function is None


class Stopwatch:
    def __init__(self, account: Account) -> None:
        self.account = account
        self.stacks: dict[int, list[Span]] = {}
        self.interruptions = 0
        """Counts compiles and experiments, so that a step which had one can be told."""
        self.examining_seconds = 0.0
        self.waits = False
        """Whether a graph has run on a GPU."""

    @property
    def top(self) -> Span | None:
        stack = self.stacks.get(threading.get_ident())
        return stack[-1] if stack else None

    def weight_of(self, number: int) -> int:
        """Returns how many calls the one with this number stands for."""
        if not self.waits:
            return 1
        if device.is_recording():
            return 0
        return 1 if number <= _ALL_UNTIL else 0 if number % _THEN_EVERY else _THEN_EVERY

    def enter(self, span: Span) -> Span:
        if self.waits and span.weight:
            device.synchronize()
        self.stacks.setdefault(threading.get_ident(), []).append(span)
        span.started = perf_counter()
        return span

    def leave(self, span: Span, waiting: int = 0) -> float:
        """Returns its seconds, less those of the spans inside it. `waiting` is a thread that has waited for it."""
        try:
            if self.waits and span.weight:
                device.synchronize()
        finally:
            elapsed, stack = perf_counter() - span.started, self.stacks.get(threading.get_ident(), [])
            if span in stack:  # A backward pass that raised has left its own behind.
                del stack[stack.index(span) :]
        for outer in (stack or self.stacks.get(waiting, []))[-1:]:
            outer.inner += elapsed
        return elapsed - span.inner

    @contextmanager
    def phase(self, phase: Phase, function: Function | None = None, compile: Compile | None = None) -> Iterator[None]:
        """Charges the block to this compile, or else to the one whose work or graph is going on."""
        if (top := self.top) and compile is None:
            function, compile = top.function, top.compile
        if compile is None or (top and top.is_own):
            yield
            return
        self.interruptions += 1
        span = self.enter(Span(function, compile, top.graph if top else None, phase, weight=0))
        try:
            yield
        finally:
            compile.phases[phase] = compile.phases.get(phase, 0.0) + self.leave(span)

    @contextmanager
    def own(self) -> Iterator[None]:
        """Keeps the block out of the job's time."""
        self.interruptions += 1
        span = self.enter(Span())
        try:
            yield
        finally:
            self.account.own_seconds += self.leave(span) + span.inner

    def unfinished(self) -> Iterator[tuple[Span, float]]:
        """Yields each span of a compile or of torchblame's own that is still open, with its seconds so far."""
        now = perf_counter()
        for stack in [list(each) for each in list(self.stacks.values())]:
            for span, until in zip(stack, [*(each.started for each in stack[1:]), now], strict=False):
                if span.started and until and (span.phase or span.is_own):
                    yield span, until - span.started - span.inner
