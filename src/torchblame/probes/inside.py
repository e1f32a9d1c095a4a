"""Runs inside the script's process: waits for the first torch.compile, and then puts the plan into force."""

import atexit
import functools
import os
import runpy
import sys
from collections.abc import Callable
from contextlib import ExitStack

import msgspec

from torchblame.compiler import disguise, entry
from torchblame.compiler.failures import describe, is_ours
from torchblame.compiler.patching import UnavailableError
from torchblame.model.events import Event, Raised, Void
from torchblame.probes import footprint, watching
from torchblame.probes.imports import uncollected, when_imported
from torchblame.probes.order import read_order

Emit = Callable[[Event], None]

_for_life = ExitStack()
"""Holds the hooks. It is never closed: the script's own exit handlers may still compile."""


def enter() -> None:
    try:
        order = read_order()
        emit = appender(order.events)
    except OSError:
        return  # This process has outlived its probe, or has inherited the variable on another machine.
    atexit.register(_report_exception, emit)
    if order.disguise:
        disguise.wear(order.disguise)
    if order.watch_footprint:
        footprint.watch(emit, _for_life)
    when_imported("torch", lambda: watching.from_the_start(order, emit, _for_life))

    @functools.cache
    def install() -> None:
        with uncollected():
            from torchblame.compiler.hooks import in_force

            adapt = watching.around_backends(order, emit, _for_life)
            _for_life.enter_context(in_force(order.plan, order.places, emit, adapt))
            watching.around_hooks(order, _for_life)
        if order.watch_footprint:
            footprint.report_imports(emit)

    for door in entry.DOORS:
        when_imported(door.partition(":")[0], functools.partial(_arm, door, install, emit))
    if order.prelude:
        try:
            runpy.run_path(order.prelude)
        except Exception as error:
            emit(Void(f"the workaround raised {describe(error)}"))


def appender(path: str) -> Emit:
    os.close(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600))

    def emit(event: Event) -> None:
        # Opened anew each time, since the script may fork, or close descriptors that it does not own.
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
        try:
            os.write(descriptor, msgspec.json.encode(event) + b"\n")
        finally:
            os.close(descriptor)

    return emit


def _arm(door: str, install: Callable[[], None], emit: Emit) -> None:
    try:
        _for_life.enter_context(entry.before_first_call(door, install))
    except UnavailableError as error:
        emit(Void(f"torchblame cannot steer this torch: {error}"))


def _report_exception(emit: Emit) -> None:
    # Python sets this whichever exception hook the script has installed.
    error = getattr(sys, "last_value", None)
    if isinstance(error, BaseException):
        failure = describe(error)
        emit(Void(f"torchblame itself raised {failure}") if is_ours(error) else Raised(failure))
