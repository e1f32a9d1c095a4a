"""Puts a plan into force in this process."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch

from torchblame.compiler import (
    caches,
    decompositions,
    directions,
    entry,
    fusions,
    graphs,
    inplace,
    lowerings,
    partitioner,
    passes,
    patterns,
    settings,
    vectorization,
)
from torchblame.compiler.patching import UnavailableError
from torchblame.compiler.switchboard import Switchboard
from torchblame.model.events import Event, Hooked, Unavailable, Void
from torchblame.model.places import Places
from torchblame.model.plan import AS_IT_IS, Plan

Hook = Callable[[Switchboard], AbstractContextManager[None]]

DECISION_HOOKS: dict[str, Hook] = {
    "decompositions": decompositions.hook,
    "the partitioner and CSE": partitioner.hook,
    "directions and CUDA graphs": directions.hook,
    "passes": passes.hook,
    "patterns": patterns.hook,
    "lowerings": lowerings.hook,
    "vectorization": vectorization.hook,
    "fusions": fusions.hook,
    "in-place reuse": inplace.hook,
}


@contextmanager
def in_force(plan: Plan, places: Places, emit: Callable[[Event], None]) -> Iterator[None]:
    board = Switchboard(plan, emit)
    emit(Hooked(str(torch.__version__)))
    with ExitStack() as stack:
        try:
            stack.enter_context(caches.hook(board, places))
            for essential in (settings.hook, entry.hook, graphs.hook):
                stack.enter_context(essential(board))
        except UnavailableError as error:
            emit(Void(f"torchblame cannot steer this torch: {error}"))
        # The first run is the reference for all others, so it is disturbed as little as can be.
        for name, hook in DECISION_HOOKS.items() if plan != AS_IT_IS else ():
            try:
                stack.enter_context(hook(board))
            except UnavailableError as error:
                emit(Unavailable(f"{name}: {error}"))
        yield
