"""Makes the held call again, under one plan."""

import functools
import gc
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from torchblame.debug_log import swallowed
from torchblame.model.checks.comparison import Checking, Difference
from torchblame.model.decisions.plan import Rung, Watch
from torchblame.model.protocol.events import Compared, Crosschecked, Event, Mismatched, Refused
from torchblame.model.protocol.held import HeldProbe
from torchblame.model.protocol.mail import Probe, post
from torchblame.model.protocol.spec import ProbeSpec
from torchblame.target.agent.originals import forbid_changes
from torchblame.target.agent.reporting import Emit
from torchblame.target.compare import EagerChecker
from torchblame.target.compare.copies.heap import release_free_memory
from torchblame.target.compare.copies.snapshots import is_plain
from torchblame.target.compare.evidence import Evidence
from torchblame.target.compare.subject import Run, leaves_of
from torchblame.target.decisions.dynamo.splitting import compile_runs
from torchblame.target.decisions.hooks import in_force
from torchblame.target.decisions.switchboard import Adapt, Backend
from torchblame.target.failures import describe
from torchblame.target.hosts.held.raising import FailedFrame
from torchblame.target.hosts.held.recompiling import KeptGraph, forget_loaded_kernels
from torchblame.target.origins import Graph

_LONGEST_CALL = 120.0


@dataclass(frozen=True)
class HeldGraph:
    kept: KeptGraph
    evidence: Evidence
    draws_like_eager: bool = False
    """Whether the compile with `fallback_random` is what went wrong, so that probes need compile only that."""
    faults: dict[HeldProbe, Difference] = field(default_factory=dict)
    """The first difference that each way of probing it has shown."""

    def arguments(self, tensors: list[Any]) -> list[Any]:
        """Returns the call's arguments with these tensors in their places, less those that the graph itself holds."""
        return self.evidence.traced.arguments(tensors)[: len(self.kept.examples)]


def probe_graph(held: HeldGraph, spec: ProbeSpec, subject: HeldProbe, emit: Emit) -> None:
    kept, evidence = held.kept, held.evidence
    forget_loaded_kernels()
    if evidence.snapshot.is_large:  # The last probe's copies lie in reference cycles.
        gc.collect()
        release_free_memory()
    with ExitStack() as stack:
        watched = stack.enter_context(_watching(held, spec, subject, emit))
        adapt = functools.partial(_in_window, kept, subject.window, watched) if subject.window else watched
        stack.enter_context(kept.settings())
        if held.draws_like_eager:
            stack.enter_context(torch._inductor.config.patch(fallback_random=True))
        board = stack.enter_context(in_force(spec.plan, spec.places, emit, adapt))
        compiled = None

        def call(tensors: list[Any], leaves: list[Any]) -> None:
            nonlocal compiled
            args = held.arguments(tensors)
            if compiled is None:
                compiled = kept.compile(board, args, whole=not subject.window)
            run = Run(leaves_of(compiled(*args)), tensors, leaves)
            if evidence.incoming or evidence.incoming is None or subject.backward:
                wanted = [index for index, leaf in enumerate(leaves) if leaf is not None]
                run.gradients(evidence.incoming or _made_up_gradients(run.outputs), wanted)

        evidence.repeat(call)


def trace_frame(frame: FailedFrame, spec: ProbeSpec, emit: Emit) -> None:
    refused: list[Event] = []

    def listen(event: Event) -> None:
        if isinstance(event, Refused):
            refused.append(event)
        emit(event)

    forget_loaded_kernels()
    with in_force(spec.plan, spec.places, listen):
        frame.trace(lambda: bool(refused))


def run_frame(frame: FailedFrame, probe: Probe, emit: Emit) -> None:
    """Really calls the function, uncompiled, and checks its ops against their fake kernels.

    It may be a whole training loop. Dynamo had traced all up to the failing line, so a call that comes to change a
    file, or takes long, is past that line: the probe then passes, and the process ends.
    """
    from torchblame.target.crossref import watching

    def pass_and_end() -> NoReturn:
        post(probe.file(probe.subject.id, "status"), b"0")
        os._exit(1)

    spec, options = probe.spec, probe.spec.checks
    forbid_changes(pass_and_end)
    timer = threading.Timer(_LONGEST_CALL, pass_and_end)
    with ExitStack() as stack:
        timer.start()
        stack.callback(timer.cancel)
        stack.enter_context(in_force(spec.plan, spec.places, emit))
        found = watching(lambda mismatch: emit(Mismatched(mismatch)), scope=options.scope, ignore=options.ignore)
        checker = stack.enter_context(found)
        frame.run()
    emit(Crosschecked(checker.coverage))


def try_backward(held: HeldGraph, compiled: Callable[..., Any]) -> None:
    """Runs the job's own compiled code forward and backward, on copies. Only an error of the compiler's is raised.

    The graph is retained if it can be, since a backward that is compiled without that could not retain the job's.
    """
    for retain in (True, False):
        try:
            with held.evidence.again():
                tensors, leaves = held.evidence.copies()
                outputs = leaves_of(compiled(*held.arguments(tensors)))
                given, wanted = _made_up_gradients(outputs), [leaf for leaf in leaves if leaf is not None]
                torch.autograd.grad([outputs[i] for i in given], wanted, [*given.values()], retain, allow_unused=True)
            return
        except Exception as error:
            if (failure := describe(error)).compiling or failure.on_device:
                raise
            swallowed("trying a backward pass")


def _made_up_gradients(outputs: list[Any]) -> dict[int, Any]:
    """Returns a random gradient for each output that takes one. A subclass may lack ops, so it gets its own values."""
    draws = torch.Generator().manual_seed(0)
    return {
        index: torch.randn(each.shape, generator=draws, device="cpu").to(each) if is_plain(each) else each.detach()
        for index, each in enumerate(outputs)
        if isinstance(each, torch.Tensor) and each.requires_grad
    }


@contextmanager
def _watching(held: HeldGraph, spec: ProbeSpec, subject: HeldProbe, emit: Emit) -> Iterator[Adapt]:
    """Yields the adapter that runs the plan's checks, and reports their result on the way out."""
    plan, options, faults = spec.plan, spec.checks, held.faults
    if Watch.FAKES in plan.watch:
        from torchblame.target.crossref import CheckingBackend

        ignored = (*options.ignore, "_c10d_functional.*")  # They are only imitated here.
        checking = CheckingBackend(lambda found: emit(Mismatched(found)), scope=options.scope, ignore=ignored)
        check = checking.as_traced if plan.rung is Rung.NONE else checking
        yield lambda backend, graph: lambda gm, inputs: check(gm, inputs if subject.window else held.kept.examples[:])
        emit(Crosschecked(checking.coverage))
    elif Watch.EAGER in plan.watch:
        limits = Checking(rtol=options.checking.rtol, atol=options.checking.atol, strict=Watch.STRICT in plan.watch)
        checker = EagerChecker(limits, lambda fault: faults.update({subject: faults.get(subject, fault)}))
        checker.recall(faults.get(subject))
        try:
            yield lambda backend, graph: checker.backend(backend, graph.name)
        finally:
            emit(Compared(os.getpid(), checker.tally))
    else:
        yield lambda backend, graph: backend


def _in_window(kept: KeptGraph, window: tuple[str, ...], watched: Adapt, backend: Backend, graph: Graph) -> Backend:
    def compile_graph(gm: Any, example_inputs: list[Any]) -> Any:
        wanted = {node: node.name in window for node in gm.graph.nodes if node.op.startswith("call")}
        return compile_runs(gm, kept.examples, wanted, watched(backend, graph))

    return compile_graph
