"""Runs inside the script's process: waits for the first torch.compile, and then puts the plan into force."""

import atexit
import functools
import gc
import importlib
import runpy
from collections.abc import Callable
from contextlib import ExitStack

from msgspec import structs

from torchblame.compiler import disguise, entry, ranks
from torchblame.compiler.failures import describe
from torchblame.compiler.patching import UnavailableError
from torchblame.model.events import Void
from torchblame.probes import footprint, telling, watching
from torchblame.probes.files.inside import keep_originals
from torchblame.probes.imports import uncollected, when_imported
from torchblame.probes.order import Order, read_order
from torchblame.probes.steering import Steering
from torchblame.probes.telling import Emit

_SLOW_TO_IMPORT = ("torch._dynamo", "torch._inductor.lowering")
"""Whatever is watched is imported with the collector off."""

_for_life = ExitStack()
"""Holds the hooks. It is never closed: the script's own exit handlers may still compile."""


def enter() -> None:
    try:
        order = read_order()
    except OSError:
        return  # This process has outlived its probe, or has inherited the variable on another machine.
    emit = telling.appender(order.events)
    _for_life.callback(id, _for_life)  # A cycle, or else Python's shutdown would undo the hooks, and noisily fail to.
    atexit.register(gc.freeze)  # Python would spend a second on looking for garbage among torch's objects.
    for module in _SLOW_TO_IMPORT:
        when_imported(module, lambda: None)
    atexit.register(telling.report_last_exception, emit)
    watching_spawned = ranks.watching_spawned(functools.partial(telling.report_exception, emit))
    when_imported(ranks.SPAWN, lambda: _for_life.enter_context(watching_spawned))
    if order.disguise:
        disguise.wear(order.disguise)
        gc.set_threshold(50_000)  # A replay is over before its garbage matters.
    if order.undo_log:
        keep_originals(order.undo_log, _for_life)
    if order.watch_footprint:
        footprint.watch(emit, _for_life)
    when_imported("torch", lambda: watching.from_the_start(order, emit, _for_life))

    steering = Steering(order.places, emit)
    _for_life.callback(steering.lift)

    @functools.cache
    def install() -> None:
        with uncollected():
            final = _when_known(order) if order.gate else order
            steering.adapt = watching.around_backends(final, emit, steering, _for_life)
            steering.enforce(final.plan)
            watching.around_hooks(final, _for_life)
        if order.watch_footprint:
            footprint.report_imports(emit)
        if order.deadline and ranks.rank_and_size():
            telling.report_waiting(emit, order.deadline)

    for door in entry.DOORS:
        when_imported(door.partition(":")[0], functools.partial(_arm, door, install, emit))
    if order.prelude:
        try:
            runpy.run_path(order.prelude)
        except Exception as error:
            emit(Void(f"the workaround raised {describe(error)}"))


def _when_known(order: Order) -> Order:
    from torchblame.compiler.warmup import prepare
    from torchblame.probes.standby import plan_behind

    assert order.gate
    importlib.import_module("torchblame.probes.comparing")
    prepare(order.places)
    return structs.replace(order, plan=plan_behind(order.gate))


def _arm(door: str, install: Callable[[], None], emit: Emit) -> None:
    try:
        _for_life.enter_context(entry.before_first_call(door, install))
    except UnavailableError as error:
        emit(Void(f"torchblame cannot steer this torch: {error}"))
