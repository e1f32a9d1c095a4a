"""Inside the script's process: compares compiled calls with eager, and ends the run at the first that is wrong."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack

from msgspec import structs

from torchblame.checks.eager import Checker
from torchblame.compiler import callables
from torchblame.compiler.failures import describe, raised_in_backward
from torchblame.compiler.origins import Graph
from torchblame.compiler.switchboard import Backend
from torchblame.compiler.transcript.settings import changed_settings
from torchblame.model.comparison import Difference
from torchblame.model.events import Compared, Event
from torchblame.model.failure import Failure
from torchblame.model.plan import Watch
from torchblame.probes import capturing
from torchblame.probes.leaving import at_exit, leave_at_once
from torchblame.probes.order import Order
from torchblame.probes.sufficing import Finish, followed_by

_REPORT_EVERY = 2.0


class Comparing:
    def __init__(self, order: Order, emit: Callable[[Event], None], lifetime: ExitStack) -> None:
        self._order, self._emit = order, emit
        options = structs.replace(order.checks.checking, strict=Watch.STRICT in order.plan.watch)
        self._checker = Checker(options, self._stop_at)
        self._process = os.getpid()
        self._reported = -_REPORT_EVERY
        self._finish = Finish(order.plan, emit, self._checker.calls)
        if options.whole_callable:
            lifetime.enter_context(callables.wrapping(self._checker.callable))
        at_exit(self._at_exit)

    def adapt(self, backend: Backend, graph: Graph) -> Backend:
        if self._order.capture:
            graph.settings = list(changed_settings())
        checked = self._checker.backend(backend, graph.name, graph if self._order.capture else None)
        return self._finish.adapt(followed_by(checked, self._after_call), graph)

    def _after_call(self) -> None:
        if (now := time.monotonic()) > self._reported + _REPORT_EVERY:  # The run may end without its exit handlers.
            self._reported = now
            self._report()

    def _report(self) -> None:
        # A forked worker goes on from its parent's counts.
        if os.getpid() == self._process or self._checker.tally.fault:
            self._emit(Compared(os.getpid(), self._checker.tally))

    def _stop_at(self, difference: Difference) -> None:
        self._report()
        print(f"torchblame: {difference}", file=sys.stderr)
        if self._order.capture and (evidence := self._checker.evidence):
            capturing.write(self._order.capture, evidence, Failure.of(difference), self._emit)
        leave_at_once(1)

    def _at_exit(self) -> None:
        self._report()
        error, evidence = getattr(sys, "last_value", None), self._checker.evidence
        if not (self._order.capture and evidence and isinstance(error, Exception)):
            return
        if evidence.incoming is not None or raised_in_backward(error):
            capturing.write(self._order.capture, evidence, describe(error), self._emit)
