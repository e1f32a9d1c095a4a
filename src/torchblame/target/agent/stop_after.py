"""Ends a run that has got well past the call at which the first run went wrong."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from torchblame.model.decisions.kinds import Trait, kinds_with
from torchblame.model.decisions.plan import Plan
from torchblame.model.decisions.settings import settings_in
from torchblame.model.protocol.events import Sufficed
from torchblame.target.agent.exits import leave_at_once
from torchblame.target.agent.reporting import Emit
from torchblame.target.decisions.switchboard import Backend
from torchblame.target.origins import Graph

GRACE = 20.0
"""Seconds for which a run goes on after the call that its plan names."""


class StopAfter:
    """Counts calls, and ends the process `GRACE` seconds after the call that `plan.until` names.

    `numbered` gives the comparison's number for a function's latest call. All graphs after a function's first graph
    break share those numbers, so without it, or if the plan may add a break, the calls of one graph are counted.
    """

    def __init__(self, plan: Plan, emit: Emit, numbered: Callable[[str], int] | None = None) -> None:
        self._until, self._emit, self._numbered = plan.until, emit, numbered
        sets_dynamo = any(setting.namespace == "dynamo" for setting in settings_in(plan.off))
        self._may_split = sets_dynamo or plan.touches(kinds_with(Trait.BREAKS_GRAPHS))
        self._calls: Counter[str] = Counter()
        self._deadline: float | None = None

    def adapt(self, backend: Backend, graph: Graph) -> Backend:
        return followed_by(backend, lambda: self._after_call(graph)) if self._until else backend

    def _after_call(self, graph: Graph) -> None:
        assert self._until
        function, last = self._until
        if graph.name == function:
            self._calls[graph.id] += 1
        calls = max(self._calls.values(), default=0)
        if self._numbered and not (self._may_split and calls):
            calls = self._numbered(function)
        if calls > last:  # By then its backward has run, as a rule.
            self._deadline = self._deadline or time.monotonic() + GRACE
        if self._deadline and time.monotonic() > self._deadline:
            self._emit(Sufficed())
            leave_at_once(0)


def followed_by(backend: Backend, after_each_call: Callable[[], None]) -> Backend:
    def compile_graph(gm: Any, example_inputs: list[Any]) -> Any:
        compiled = backend(gm, example_inputs)

        def run(*args: Any) -> Any:
            result = compiled(*args)
            after_each_call()
            return result

        return run

    return compile_graph
