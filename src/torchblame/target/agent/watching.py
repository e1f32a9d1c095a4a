"""Starts whatever the plan asks to have watched besides decisions."""

from contextlib import ExitStack
from typing import TYPE_CHECKING

from torchblame.model.decisions.plan import Rung, Watch
from torchblame.model.protocol.events import Crosschecked, Mismatched
from torchblame.model.protocol.spec import ProbeSpec
from torchblame.target.agent.exits import at_exit
from torchblame.target.agent.reporting import Emit
from torchblame.target.agent.steering import Steering
from torchblame.target.decisions.switchboard import Adapt

if TYPE_CHECKING:
    from torchblame.target.speed.observer import Observer


def from_the_start(spec: ProbeSpec, emit: Emit, lifetime: ExitStack) -> None:
    """Starts the watches that must see the script's first op, long before anything is compiled."""
    watch = spec.plan.watch
    if spec.capture:
        from torchblame.target.capture.flags import note_defaults

        note_defaults()
    if Watch.FORWARD_LINES in watch:
        from torchblame.target.decisions.compiled_autograd.engine import remember_forward_lines

        remember_forward_lines()
    if Watch.GRADIENTS in watch:
        from torchblame.target.decisions.compiled_autograd import gradient_hooks, gradients
        from torchblame.target.decisions.switchboard import Switchboard

        lifetime.enter_context(gradients.watched(emit))
        lifetime.enter_context(gradient_hooks.hook(Switchboard(spec.plan, emit)))
    if Watch.FAKES in watch and spec.plan.rung is Rung.NONE:
        from torchblame.target.crossref import watching

        options = spec.checks
        checker = lifetime.enter_context(
            watching(lambda found: emit(Mismatched(found)), scope=options.scope, ignore=options.ignore)
        )
        at_exit(lambda: emit(Crosschecked(checker.coverage)))
        at_exit(checker.report_missing_fakes)


def around_hooks(spec: ProbeSpec, lifetime: ExitStack) -> None:
    """Starts the recording of a trace, whose hooks go on top of the plan's own."""
    is_timed = spec.observing is not None and spec.observing.experiments
    if Watch.TRACE in spec.plan.watch or is_timed:
        from torchblame.target.trace import recording

        def append(piece: bytes) -> None:
            with open(spec.trace, "ab", buffering=0) as file:  # One write, so that processes do not interleave.
                file.write(piece)

        lifetime.enter_context(recording(append, lightly=is_timed))


def observer_for(spec: ProbeSpec, steering: Steering) -> "Observer | None":
    """Returns what keeps an account of the job's time, if one is wanted, and lets it wrap each graph."""
    if spec.observing is None:
        return None
    from torchblame.target.speed.observer import Observer

    observer = Observer(spec.observing, spec.places, steering.adapt, spec.checks.checking.first or 0)
    steering.adapt = observer.adapt
    return observer


def around_backends(spec: ProbeSpec, emit: Emit, steering: Steering, lifetime: ExitStack) -> Adapt | None:
    """Returns the adapter that wraps each graph's backend for the plan's checks, if it has any."""
    if Watch.FAKES in spec.plan.watch and spec.plan.rung is not Rung.NONE:
        from torchblame.target.crossref import CheckingBackend

        options = spec.checks
        checking = CheckingBackend(lambda found: emit(Mismatched(found)), scope=options.scope, ignore=options.ignore)
        at_exit(lambda: emit(Crosschecked(checking.coverage)))
        return lambda backend, graph: checking
    if spec.plan.jitter:
        from torchblame.target.compare.jitter import jittered

        return lambda backend, graph: jittered(backend, spec.plan.jitter)
    if Watch.EAGER in spec.plan.watch:
        from torchblame.target.agent.comparing import Comparing

        return Comparing(spec, emit, steering, lifetime).adapt
    if spec.plan.until:
        from torchblame.target.agent.stop_after import StopAfter

        return StopAfter(spec.plan, emit).adapt
    return None
