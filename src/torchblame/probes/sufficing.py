"""Inside the script's process: ends a run that has got well past the call at which the first run went wrong."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from torchblame.compiler.origins import Graph
from torchblame.compiler.switchboard import Adapt, Backend
from torchblame.model.events import Sufficed
from torchblame.probes.leaving import leave_at_once
from torchblame.probes.telling import Emit

GRACE = 20.0
"""Seconds for which a run goes on after the call that its plan names."""


class Finish:
    def __init__(self, until: tuple[str, int] | None, emit: Emit) -> None:
        self._until, self._emit = until, emit
        self._deadline: float | None = None

    def check(self, calls_of: Callable[[str], int]) -> None:
        if self._until and calls_of(self._until[0]) > self._until[1]:  # By then its backward has run, as a rule.
            self._deadline = self._deadline or time.monotonic() + GRACE
        if self._deadline and time.monotonic() > self._deadline:
            self._emit(Sufficed())
            leave_at_once(0)


def counting_calls(finish: Finish) -> Adapt:
    """For a run in which no comparison counts them. Each graph has its own count, since a cure may split one."""
    calls: Counter[str] = Counter()

    def adapt(backend: Backend, graph: Graph) -> Backend:
        def count() -> None:
            calls[graph.id] += 1
            finish.check(lambda function: calls[graph.id] if function == graph.name else 0)

        return followed_by(backend, count)

    return adapt


def followed_by(backend: Backend, after_each_call: Callable[[], None]) -> Backend:
    def compile_graph(gm: Any, example_inputs: list[Any]) -> Any:
        compiled = backend(gm, example_inputs)

        def run(*args: Any) -> Any:
            result = compiled(*args)
            after_each_call()
            return result

        return run

    return compile_graph
