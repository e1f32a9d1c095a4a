"""Puts a plan into force in this process."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from torchblame.model.decisions.plan import Plan
from torchblame.model.protocol.events import Event, Hooked, Unavailable, Void
from torchblame.model.protocol.places import Places
from torchblame.target.compare import kernels
from torchblame.target.decisions import caches, discovery, settings
from torchblame.target.decisions.aot import body_lines, decompositions, partitioner
from torchblame.target.decisions.compiled_autograd import capture
from torchblame.target.decisions.dynamo import fake_kernels, frames, graphs, higher_order, shapes, statements
from torchblame.target.decisions.inductor import (
    directions,
    fallbacks,
    fusions,
    inplace,
    lowerings,
    passes,
    patterns,
    reuse,
    vectorization,
)
from torchblame.target.decisions.limits import outputs
from torchblame.target.decisions.stores import Stores
from torchblame.target.decisions.switchboard import Adapt, Switchboard
from torchblame.target.decisions.triton import forms, launches, templates, user_kernels, winners
from torchblame.target.errors import unbacked
from torchblame.target.frontends import aot_compile, inductor, torch_compile
from torchblame.target.frontends.export import hooks as export
from torchblame.target.patching import Patch, UnavailableError
from torchblame.target.replacements import noting_replacements

DECISION_HOOKS: dict[str, Callable[[Switchboard], Patch]] = {
    "compiled autograd": capture.hook,
    "functions and guards": frames.hook,
    "statements": statements.hook,
    "higher-order ops": higher_order.hook,
    "the lines in bodies": body_lines.hook,
    "the lines of replaced nodes": lambda _: noting_replacements(),
    "fake kernels": fake_kernels.hook,
    "shapes": shapes.hook,
    "decompositions": decompositions.hook,
    "the partitioner and CSE": partitioner.hook,
    "directions and CUDA graphs": directions.hook,
    "passes": passes.hook,
    "patterns": patterns.hook,
    "lowerings": lowerings.hook,
    "templates": templates.hook,
    "vectorization": vectorization.hook,
    "fusions": fusions.hook,
    "in-place reuse": inplace.hook,
    "the forms of Triton kernels": forms.hook,
    "what Triton kernels write": user_kernels.writes_hook,
    "the launch of Triton kernels": user_kernels.hook,  # Inside the next, so that it sees the configuration left.
    "launch configurations": launches.hook,
    "reuse of buffers": reuse.hook,
    "results of fallbacks": fallbacks.hook,
    "reading the buffers between kernels": kernels.hook,
}
_FRONT_ENDS: dict[str, Callable[[Switchboard], Patch]] = {
    "export": export.hook,
    "aot_compile": aot_compile.hook,
    "graphs that are handed to Inductor": inductor.hook,
}


@contextmanager
def in_force(
    plan: Plan, places: Places, emit: Callable[[Event], None], adapt: Adapt | None = None
) -> Iterator[Switchboard]:
    board = Switchboard(plan, emit, adapt)
    board.winners, board.may_tune = Path(places.first_kernels, "winners"), False
    board.scratch = None if plan.is_undisturbed else Path(places.graphs, "stored")
    board.stores = Stores(Path(places.first_kernels, "stored.jsonl"), is_probe=not plan.is_undisturbed)
    emit(Hooked(str(torch.__version__)))
    with ExitStack() as stack:
        try:
            stack.enter_context(caches.hook(board, places))
            for essential in (settings.hook, torch_compile.hook, graphs.hook):
                stack.enter_context(essential(board))
        except UnavailableError as error:
            emit(Void(f"torchblame cannot steer this torch: {error}"))
        stack.enter_context(other_front_ends(board))
        stack.enter_context(board.stores.hiding())
        tuning = [winners.recording(winners.Winners(board.winners))] if plan.is_undisturbed else []
        for observer in (unbacked.noting_lines(), outputs.hook(board), discovery.hook(board), *tuning):
            try:
                stack.enter_context(observer)
            except UnavailableError as error:
                emit(Unavailable(str(error)))
        if not plan.is_undisturbed:
            stack.enter_context(deciding(board))
        yield board


def deciding(board: Switchboard) -> Patch:
    return _as_far_as_they_fit(DECISION_HOOKS, board)


def other_front_ends(board: Switchboard) -> Patch:
    return _as_far_as_they_fit(_FRONT_ENDS, board)


@contextmanager
def _as_far_as_they_fit(hooks: Mapping[str, Callable[[Switchboard], Patch]], board: Switchboard) -> Iterator[None]:
    with ExitStack() as stack:
        for name, hook in hooks.items():
            try:
                stack.enter_context(hook(board))
            except UnavailableError as error:
                board.emit(Unavailable(f"{name}: {error}"))
        yield
