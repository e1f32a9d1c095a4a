"""Stops the job at its first wrong result or error, and later lets it fail or go on."""

import sys
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from msgspec import structs
from torch.utils._pytree import tree_leaves

from torchblame.debug_log import swallowing
from torchblame.model.checks.comparison import Difference, DifferenceKind
from torchblame.model.decisions.plan import FatalCall, Rung
from torchblame.model.failure import Ending, Failure
from torchblame.model.front_ends import FrontEnd
from torchblame.model.protocol.events import Faulted, Holding, Noticed, Raised, WentOn
from torchblame.model.protocol.held import HeldCall, HeldPart
from torchblame.model.protocol.mail import Mailbox, Probe
from torchblame.model.protocol.spec import ProbeSpec
from torchblame.target.agent.exits import leave_at_once
from torchblame.target.agent.reporting import Emit
from torchblame.target.agent.steering import Steering
from torchblame.target.compare import EagerChecker
from torchblame.target.compare.evidence import Evidence
from torchblame.target.compare.reference.ambient import Ambient, accelerators_of, never_traced
from torchblame.target.compare.reference.generators import kept_generators
from torchblame.target.compare.reference.graphs import copy_graph, is_dry_run
from torchblame.target.compare.subject import leaves_of
from torchblame.target.decisions.dynamo.naming import function_name
from torchblame.target.decisions.switchboard import Backend, Switchboard
from torchblame.target.failures import describe, is_ours, shortages
from torchblame.target.frontends.export import attempts
from torchblame.target.hosts.held import raising, serving
from torchblame.target.hosts.held.catching import Fate, fate_of
from torchblame.target.hosts.held.exporting import probe_export
from torchblame.target.hosts.held.probing import HeldGraph, probe_graph, run_frame, trace_frame, try_backward
from torchblame.target.hosts.held.raising import FailedFrame
from torchblame.target.hosts.held.recompiling import KeptGraph
from torchblame.target.hosts.held.siblings import what_sets_apart
from torchblame.target.origins import Graph
from torchblame.target.patching import UnavailableError, resolve

_SEEN = "_torchblame_seen"


@dataclass
class _GraphSlot:
    """The code that runs when the job calls one graph."""

    kept: KeptGraph
    board: Switchboard | None
    """The switchboard of the cure that it was compiled under, if any."""
    compiled: Any = None
    redo: Evidence | None = None
    """The call that is under way, if it has gone wrong and is to be made again with the cure."""
    has_tried_backward: bool = False
    trying: Evidence | None = None
    """The call that is under way, while its backward pass is being tried on copies."""


class Holder:
    """Holds the job while probes run. It first gives the call to `save`, since a probe may bring the process down."""

    def __init__(
        self,
        spec: ProbeSpec,
        emit: Emit,
        checker: EagerChecker,
        steering: Steering,
        save: Callable[[Evidence, Failure], None],
        lifetime: ExitStack,
    ) -> None:
        self._spec, self._emit, self._checker, self._steering, self._save = spec, emit, checker, steering, save
        self._slots: dict[str, _GraphSlot] = {}
        self._backend_error: tuple[Exception, HeldGraph] | None = None
        """The error that a backend has just raised, and its graph."""
        self._in_backward: Evidence | None = None
        self._is_probing = self._has_run_the_frame = False
        self._cured: Switchboard | None = None
        for hook in (raising.in_dynamo(self._dynamo_raised), raising.in_backward(self._backward_ended)):
            with suppress(UnavailableError):  # The failure is then looked for in further starts.
                lifetime.enter_context(hook)

    def adapt(self, backend: Backend, graph: Graph) -> Backend:
        """Returns a backend that compares calls with eager, and holds the job at one that raises."""

        def compile_graph(gm: Any, example_inputs: list[Any]) -> Any:
            known = self._slots.get(graph.id)
            slot = _GraphSlot(known.kept if known else KeptGraph(graph, copy_graph(gm)), self._cured)
            examples, compiles = [list(x) if isinstance(x, list) else x for x in example_inputs], 0

            def counted(*args: Any) -> Any:
                nonlocal compiles
                compiles += 1
                return backend(*args)

            try:
                slot.compiled = self._checker.backend(counted, graph.name, graph)(gm, example_inputs)
            except Exception as error:
                if (evidence := self._checker.evidence) and evidence.traced.graph is graph:
                    self._backend_error = error, HeldGraph(slot.kept, evidence)
                raise
            finally:
                slot.kept.has_twin = compiles > 1
                with swallowing("noting a graph's inputs"):  # Without its inputs, the graph is not held.
                    if not known:
                        slot.kept.note_inputs(examples)
                    self._slots[graph.id] = slot
            return lambda *args: self._call(slot, args)

        def compile_without_a_frame(gm: Any, example_inputs: list[Any]) -> Any:
            try:
                return compile_graph(gm, example_inputs)
            except Exception as error:
                raised, self._backend_error = self._backend_error, None
                self._raised(error, raised[1] if raised and raised[1].kept.mode else None, None)
                raise

        return compile_graph if graph.front_end is FrontEnd.COMPILE else compile_without_a_frame

    def export_raised(self, error: Exception) -> None:
        self._raised(error, None, None)

    def wrong_result(self, difference: Difference) -> bool:
        """Holds the job. Returns whether it goes on."""
        evidence = self._checker.evidence
        if evidence is None or (held := self._held_graph(evidence)) is None:
            return bool(attempts.under_way.attempt) and self._hold(Failure.of(difference), None, None)
        is_twins = held.kept.has_twin and difference.aspect not in (DifferenceKind.DISTRIBUTION, DifferenceKind.SLOPE)
        return self._hold(Failure.of(difference), replace(held, draws_like_eager=is_twins), None)

    def _call(self, slot: _GraphSlot, args: tuple[Any, ...]) -> Any:
        if is_dry_run() or self._is_probing:
            return slot.compiled(*args)
        slot.redo = slot.trying = None
        if self._cured and slot.board is not self._cured and slot.kept.mode:
            with slot.kept.settings():
                slot.board, slot.compiled = self._cured, slot.kept.compile(self._cured, args)
        try:
            result = slot.compiled(*args)
            if not slot.redo:
                self._expect_backward(slot, leaves_of(result))
        except Exception as error:
            evidence = self._checker.evidence
            if not self._raised(error, self._held_graph(evidence) if evidence else None, None) or not slot.redo:
                raise
        if slot.redo is None:
            return result
        slot.redo.snapshot.restore([leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)])
        slot.redo.ambient.random.restore()
        return self._call(slot, args)

    def _expect_backward(self, slot: _GraphSlot, outputs: list[Any]) -> None:
        evidence = self._checker.evidence
        if evidence is None or evidence.incoming is not None:
            return
        waiting = [evidence]

        @never_traced
        def note(gradients: Any) -> None:
            if waiting and not torch.compiler.is_compiling():
                self._in_backward = waiting.pop()

        for node in {each.grad_fn for each in outputs if isinstance(each, torch.Tensor)} - {None}:
            node.register_prehook(note)
        if self._spec.goes_on and not slot.has_tried_backward:
            # A fault that shows here is cured before any gradient of the job's own is wrong.
            slot.has_tried_backward, slot.trying = True, evidence
            try_backward(HeldGraph(slot.kept, evidence), slot.compiled)
            slot.trying = None

    def _dynamo_raised(self, error: Exception, frame: FailedFrame) -> bool:
        raised, self._backend_error = self._backend_error, None
        is_backends = raised and raised[0] in (error, getattr(error, "inner_exception", None))
        held = raised[1] if raised and is_backends and raised[1].kept.mode else None
        return self._raised(error, held, frame)

    def _backward_ended(self, error: Exception | None) -> None:
        if self._is_probing:
            return
        evidence, self._in_backward = self._in_backward, None
        if error and evidence:
            self._raised(error, self._held_graph(evidence), None)

    def _held_graph(self, evidence: Evidence) -> HeldGraph | None:
        slot = self._slots.get(evidence.traced.graph.id)
        return HeldGraph(slot.kept, evidence) if slot and not raising.is_captured_backward() else None

    def _raised(self, error: Exception, graph: HeldGraph | None, frame: FailedFrame | None) -> bool:
        """Holds the job at an error that will end it. Returns whether it goes on."""
        if self._is_probing or vars(error).get(_SEEN) or is_ours(error):
            return False
        vars(error)[_SEEN] = True
        here = sys._getframe()
        if (fate := fate_of(error, here)) is Fate.CONTROL_FLOW:
            return False
        failure, is_expected = describe(error, called_from=here), fate is Fate.MAY_BE_CAUGHT
        self._emit(Noticed(failure, is_expected and not failure.on_device))
        if failure.on_device:  # No probe could run here, and the call's tensors can no longer be read.
            in_backward = graph is not None and graph.evidence.incoming != {}
            call = FatalCall(graph.kept.graph.name, graph.evidence.call, in_backward) if graph else None
            self._emit(Faulted(failure, call))
            return False
        for event in shortages(error):
            self._emit(event)
        needs_history = raising.is_captured_backward() or raising.is_about_earlier_compiles(error)
        needs_history |= failure.limit is not None and not failure.compiling  # It lies in how the results are used.
        if is_expected or needs_history or not (graph or frame or attempts.under_way.attempt):
            return False
        if graph:
            self._save(graph.evidence, failure)
        return self._hold(failure, graph, frame)

    def _hold(self, failure: Failure, graph: HeldGraph | None, frame: FailedFrame | None) -> bool:
        attempt = attempts.under_way.attempt
        graph = None if attempt and attempt.breaks_assumptions else graph

        def run(probe: Probe, emit: Emit) -> None:
            if attempt and probe.subject.part is HeldPart.EXPORT:
                probe_export(attempt, probe.spec, emit)
            elif frame and probe.subject.part is HeldPart.FRAME and probe.spec.plan.rung is Rung.NONE:
                self._has_run_the_frame = True
                run_frame(frame, probe, emit)
            elif frame and probe.subject.part is HeldPart.FRAME:
                trace_frame(frame, probe.spec, emit)
            elif graph:
                probe_graph(graph, probe.spec, probe.subject, emit)

        assert self._spec.hold
        call, ambient = self._described(failure, graph, frame), Ambient.now(accelerators_of([]))
        mailbox = Mailbox(self._spec.hold, call.id)
        with resolve("torch._dynamo.convert_frame:compile_lock"):  # No other thread may compile under a probe's plan.
            self._is_probing = True
            self._steering.lift()
            try:
                with kept_generators(), mailbox.attended():
                    self._emit(Holding(call))
                    cure = serving.serve(mailbox, run)
            finally:
                self._is_probing = False
                ambient.random.restore()
            if self._has_run_the_frame:  # The job's handlers would save a state that is one call ahead of it.
                self._emit(Raised(failure, time.time()))
                leave_at_once(1)
            board = self._steering.enforce(cure or self._spec.plan)
            if cure:
                self._cured, board.may_tune = board, True
                self._emit(WentOn())
                self._checker.forgive()
            if cure and graph and not frame:
                self._slots[graph.kept.graph.id].redo = self._to_redo(graph)
        return cure is not None

    def _to_redo(self, held: HeldGraph) -> Evidence | None:
        """Returns the job's call if it can be made again: not once it has passed on gradients or has communicated."""
        evidence = held.evidence
        is_under_way = evidence.incoming == {} and evidence.collectives is None and not evidence.snapshot.changed()
        return self._slots[held.kept.graph.id].trying or (evidence if is_under_way else None)

    def _described(self, failure: Failure, graph: HeldGraph | None, frame: FailedFrame | None) -> HeldCall:
        name = function_name(frame.code) if frame else ""
        call = HeldCall(uuid.uuid4().hex[:12], name, failure, has_frame=bool(frame), can_fork=serving.can_fork())
        if attempt := attempts.under_way.attempt:
            call = structs.replace(call, function=attempt.recipe.name, has_export=True, can_go_on=False)
        if graph is None:
            return call
        kept, evidence = graph.kept, graph.evidence
        is_redone = frame is not None or self._to_redo(graph) is not None
        return structs.replace(
            call,
            function=kept.graph.name,
            call=evidence.call,
            which=what_sets_apart(kept, [slot.kept for slot in self._slots.values()]),
            steps=kept.steps,
            input_bytes=kept.input_bytes,
            is_symbolic=kept.is_symbolic,
            has_backward=evidence.incoming == {} and kept.has_backward,
            can_go_on=kept.graph.front_end is FrontEnd.COMPILE and (is_redone or failure.ending is Ending.WRONG),
            is_redone=is_redone,
        )
