"""Inside the script's process: compares compiled calls with eager, and ends the run at the first that is wrong."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

from msgspec import structs

from torchblame.checks.eager import Checker
from torchblame.compiler import callables
from torchblame.compiler.failures import describe, raised_in_backward
from torchblame.compiler.origins import Graph
from torchblame.compiler.switchboard import Backend
from torchblame.compiler.transcript.settings import changed_settings
from torchblame.model.comparison import Difference
from torchblame.model.events import Compared, Event, Sufficed
from torchblame.model.failure import Failure
from torchblame.model.plan import Watch
from torchblame.probes import capturing
from torchblame.probes.leaving import at_exit
from torchblame.probes.order import Order

GRACE = 20.0
"""Seconds for which a run goes on after the call that its plan names."""
_REPORT_EVERY = 2.0


class Comparing:
    def __init__(self, order: Order, emit: Callable[[Event], None], lifetime: ExitStack) -> None:
        self._order, self._emit = order, emit
        options = structs.replace(order.checks.checking, strict=Watch.STRICT in order.plan.watch)
        self._checker = Checker(options, self._stop_at)
        self._process = os.getpid()
        self._reported = -_REPORT_EVERY
        self._deadline: float | None = None
        if options.whole_callable:
            lifetime.enter_context(callables.wrapping(self._checker.callable))
        at_exit(self._at_exit)

    def adapt(self, backend: Backend, graph: Graph) -> Backend:
        if self._order.capture:
            graph.settings = list(changed_settings())
        checked = self._checker.backend(backend, graph.name, graph if self._order.capture else None)

        def compile_graph(gm: Any, example_inputs: list[Any]) -> Any:
            compiled = checked(gm, example_inputs)

            def run(*args: Any) -> Any:
                result = compiled(*args)
                self._after_call()
                return result

            return run

        return compile_graph

    def _after_call(self) -> None:
        now, until = time.monotonic(), self._order.plan.until
        if now > self._reported + _REPORT_EVERY:  # The run may end without its exit handlers.
            self._reported = now
            self._report()
        if until and self._checker.calls(until[0]) > until[1]:  # By then its backward has run, as a rule.
            self._deadline = self._deadline or now + GRACE
            if now > self._deadline:
                self._emit(Sufficed())
                self._end(0)

    def _report(self) -> None:
        # A forked worker goes on from its parent's counts.
        if os.getpid() == self._process or self._checker.tally.fault:
            self._emit(Compared(os.getpid(), self._checker.tally))

    def _stop_at(self, difference: Difference) -> None:
        self._report()
        print(f"torchblame: {difference}", file=sys.stderr)
        if self._order.capture and (evidence := self._checker.evidence):
            capturing.write(self._order.capture, evidence, Failure.of(difference), self._emit)
        self._end(1)

    def _at_exit(self) -> None:
        self._report()
        error, evidence = getattr(sys, "last_value", None), self._checker.evidence
        if not (self._order.capture and evidence and isinstance(error, Exception)):
            return
        if evidence.incoming is not None or raised_in_backward(error):
            capturing.write(self._order.capture, evidence, describe(error), self._emit)

    def _end(self, status: int) -> NoReturn:
        """An exception could be caught, and exit handlers might save a checkpoint that the fault has spoilt."""
        vars(sys).pop("last_value", None)
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        os._exit(status)
