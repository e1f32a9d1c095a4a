"""Runs inside the script's process: waits for its first use of the compiler, and then puts the plan into force."""

import atexit
import functools
import gc
import importlib
import runpy
from collections.abc import Callable
from contextlib import ExitStack

from msgspec import structs

from torchblame.debug_log import swallowed, writing_to
from torchblame.model.protocol.events import Void
from torchblame.model.protocol.spec import ProbeSpec, plan_behind, read_spec
from torchblame.target import ranks
from torchblame.target.agent import footprint, reporting, watching
from torchblame.target.agent.exits import at_exit
from torchblame.target.agent.imports import uncollected, when_imported
from torchblame.target.agent.originals import keep_originals
from torchblame.target.agent.reporting import Emit
from torchblame.target.agent.steering import Steering
from torchblame.target.capture import disguise
from torchblame.target.failures import describe
from torchblame.target.frontends import doors, torch_compile
from torchblame.target.patching import UnavailableError

_SLOW_TO_IMPORT = ("torch._dynamo", "torch._inductor.lowering")
"""Whatever is watched is imported with the collector off."""

_for_life = ExitStack()
"""Holds the hooks. It is never closed: the script's own exit handlers may still compile."""


def enter() -> None:
    try:
        spec = read_spec()
    except OSError:
        return  # This process has outlived its probe, or has inherited the variable on another machine.
    _for_life.enter_context(writing_to(spec.debug_log))
    emit = reporting.appender(spec.events)
    _for_life.callback(id, _for_life)  # A cycle, or else Python's shutdown would undo the hooks, and noisily fail to.
    atexit.register(gc.freeze)  # Python would spend a second on looking for garbage among torch's objects.
    for module in _SLOW_TO_IMPORT:
        when_imported(module, lambda: None)
    atexit.register(reporting.report_last_exception, emit)
    watching_spawned = ranks.watching_spawned(functools.partial(reporting.report_spawned_exception, emit))
    when_imported(ranks.SPAWN, lambda: _for_life.enter_context(watching_spawned))
    if spec.disguise:
        disguise.wear(spec.disguise)
        gc.set_threshold(50_000)  # A replay is over before its garbage matters.
    if spec.undo_log:
        keep_originals(spec.undo_log, _for_life)
    if spec.watch_footprint:
        footprint.watch(emit, _for_life)
    when_imported("torch", lambda: watching.from_the_start(spec, emit, _for_life))

    steering = Steering(spec.places, emit)
    _for_life.callback(steering.lift)

    @functools.cache
    def install() -> None:
        with uncollected():
            final = _when_known(spec) if spec.gate else spec
            steering.adapt = watching.around_backends(final, emit, steering, _for_life)
            observer = watching.observer_for(final, steering)
            steering.enforce(final.plan)
            watching.around_hooks(final, _for_life)
            if observer:
                observer.start(_for_life)
        at_exit(functools.partial(reporting.report_device, emit))
        if spec.watch_footprint:
            footprint.report_imports(emit)
        if spec.deadline and ranks.rank_and_size():
            reporting.report_waiting(emit, spec.deadline)

    for entry_point in torch_compile.ENTRY_POINTS:
        when_imported(entry_point.partition(":")[0], functools.partial(_arm, entry_point, install, emit))
    doors.open_all(_for_life, install)
    if spec.prelude:
        try:
            runpy.run_path(spec.prelude)
        except Exception as error:
            swallowed("running a workaround")
            emit(Void(f"the workaround raised {describe(error)}"))


def _when_known(spec: ProbeSpec) -> ProbeSpec:
    from torchblame.target.hosts.warmup import prepare

    assert spec.gate
    importlib.import_module("torchblame.target.agent.comparing")
    prepare(spec.places)
    return structs.replace(spec, plan=plan_behind(spec.gate))


def _arm(entry_point: str, install: Callable[[], None], emit: Emit) -> None:
    try:
        _for_life.enter_context(torch_compile.before_first_call(entry_point, install))
    except UnavailableError as error:
        emit(Void(f"torchblame cannot steer this torch: {error}"))
