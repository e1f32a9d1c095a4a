"""Compares compiled calls with eager, and stops the job at the first that is wrong."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from msgspec import structs

from torchblame.model.checks.comparison import Difference
from torchblame.model.decisions.plan import Rung, Watch
from torchblame.model.failure import Ending, Failure
from torchblame.model.protocol.events import Compared, Noticed
from torchblame.model.protocol.spec import ProbeSpec
from torchblame.target.agent.exits import at_exit, leave_at_once
from torchblame.target.agent.reporting import Emit
from torchblame.target.agent.steering import Steering
from torchblame.target.agent.stop_after import StopAfter, followed_by
from torchblame.target.capture import saving
from torchblame.target.capture.settings import changed_settings
from torchblame.target.compare import EagerChecker
from torchblame.target.compare.evidence import Evidence
from torchblame.target.decisions.switchboard import Backend
from torchblame.target.failures import describe, raised_in_backward
from torchblame.target.frontends import callables
from torchblame.target.frontends.export import attempts
from torchblame.target.hosts.held.holder import Holder
from torchblame.target.origins import Graph
from torchblame.target.patching import assigned

_REPORT_EVERY = 2.0


class Comparing:
    def __init__(self, spec: ProbeSpec, emit: Emit, steering: Steering, lifetime: ExitStack) -> None:
        self._spec, self._emit = spec, emit
        options = structs.replace(spec.checks.checking, strict=Watch.STRICT in spec.plan.watch)
        self._checker = EagerChecker(options, self._stop_at)
        self._process = os.getpid()
        self._reported = -_REPORT_EVERY
        self._doubts: tuple[bool, list[bool]] = False, []
        self._stop_after = StopAfter(spec.plan, emit, self._checker.calls)
        self._is_saved = False
        self._holder = Holder(spec, emit, self._checker, steering, self._save, lifetime) if spec.hold else None
        if not spec.disguise:  # A replay has no Python of the user's.
            sampled = partial(self._checker.sampled, same_draws=spec.plan.rung is Rung.DYNAMO)
            lifetime.enter_context(callables.wrapping_functions(sampled))
        if options.whole_callable:
            lifetime.enter_context(callables.wrapping(self._checker.callable))
        lifetime.enter_context(assigned(attempts, make=self._make))
        os.register_at_fork(after_in_child=self._checker.count_anew)
        at_exit(self._at_exit)

    def adapt(self, backend: Backend, graph: Graph) -> Backend:
        is_kept = self._spec.capture or self._holder
        if is_kept:
            graph.settings = list(changed_settings())
        if self._spec.plan.capture_before:
            backend = self._saving_first(backend)
        if self._holder:
            checked = self._holder.adapt(backend, graph)
        else:
            checked = self._checker.backend(backend, graph.name, graph if is_kept else None)
        return self._stop_after.adapt(followed_by(checked, self._after_call), graph)

    def _make(self, attempt: attempts.Attempt, action: Callable[[], Any]) -> Any:
        try:
            result = self._checker.exported(attempt, action) if attempt.is_call else action()
        except Exception as error:
            if self._holder:
                self._holder.export_raised(error)
            raise
        self._after_call()
        return result

    def _saving_first(self, backend: Backend) -> Backend:
        """Returns a backend whose code captures the call that the plan names, just before it makes it."""

        def run(compiled: Any, *args: Any) -> Any:
            fatal, evidence = self._spec.plan.capture_before, self._checker.evidence
            if fatal and evidence and (evidence.traced.graph.name, evidence.call) == (fatal.function, fatal.call):
                # The driver puts in the failure, once the run has ended with it.
                self._save(replace(evidence, incoming=None if fatal.in_backward else {}), Failure(Ending.SIGNAL, ""))
            return compiled(*args)

        return lambda gm, example_inputs: partial(run, backend(gm, example_inputs))

    def _after_call(self) -> None:
        if os.getpid() != self._process:
            self._report_from_a_fork()
        elif (now := time.monotonic()) > self._reported + _REPORT_EVERY:  # The run may end without its exit handlers.
            self._reported = now
            self._report()

    def _report_from_a_fork(self) -> None:
        """Tells at once what would rule out a plain `healthy`. A pool's workers end without their exit handlers."""
        tally = self._checker.tally
        if (doubts := (bool(tally.undecided), [each.forbids_healthy for each in tally.omissions])) != self._doubts:
            self._doubts = doubts
            self._emit(Compared(os.getpid(), structs.replace(tally, originals=())))

    def _report(self) -> None:
        if os.getpid() == self._process or self._checker.tally.fault:
            self._emit(Compared(os.getpid(), self._checker.tally))

    def _stop_at(self, difference: Difference) -> None:
        self._emit(Noticed(Failure.of(difference)))
        self._report()
        if evidence := self._checker.evidence:
            self._save(evidence, Failure.of(difference))
        if not (self._holder and self._holder.wrong_result(difference)):
            print(f"torchblame: {difference}", file=sys.stderr)
            leave_at_once(1)

    def _save(self, evidence: Evidence, failure: Failure) -> None:
        if self._spec.capture and not self._is_saved:
            self._is_saved = True
            saving.write(self._spec.capture, evidence, failure, self._emit)

    def _at_exit(self) -> None:
        self._report()
        error, evidence = getattr(sys, "last_value", None), self._checker.evidence
        if evidence and isinstance(error, Exception) and (evidence.incoming is not None or raised_in_backward(error)):
            failure = describe(error)
            if not failure.on_device:
                self._save(evidence, failure)
