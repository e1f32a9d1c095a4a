"""Keeps runs on copies away from the program's CUDA graphs, and from its captures of a stream.

Under `reduce-overhead`, one manager for each thread and device keeps a tree of all compiled calls and one memory pool
for their outputs. A call that it sees may be recorded anew, or may free the outputs of the calls before it.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from torchblame.target.compare.copies.snapshots import plain_parts
from torchblame.target.patching import assigned

_TREES = "torch._inductor.cudagraph_trees"


def is_capturing() -> bool:
    """Whether the current stream is being captured. Kernels do not run then, and waiting for one ruins the capture."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _containers() -> dict[int, Any]:
    trees = sys.modules.get(_TREES)
    return trees.get_obj(trees.local, "tree_manager_containers") if trees else {}


def _managers() -> list[Any]:
    return [each.tree_manager for each in _containers().values() if each.tree_manager]


def has_replayed() -> bool:
    """Whether the latest call that could use a CUDA graph got its results from one. A warm-up does not."""
    return any(manager.path_state.name in ("RECORDING", "EXECUTION") for manager in _managers())


def in_their_pool(tensors: Sequence[Any]) -> set[int]:
    """Returns the indices of the tensors that a CUDA graph made. A replay fails if one lives longer than it used to."""
    pool = {each for manager in _managers() for each in manager.live_cudagraph_pool_storages_in_curr_execution()}
    if not pool:
        return set()
    return {i for i, each in enumerate(tensors) if any(x.untyped_storage()._cdata in pool for x in plain_parts(each))}


@contextmanager
def bypassed() -> Iterator[None]:
    """Makes compiled code launch its kernels one by one on this thread, and leaves the managers as they were."""
    with ExitStack() as stack:
        if managers := _managers():
            trees = sys.modules[_TREES]
            # An eager run may call torch.compile itself, which would count as the start of the program's next step.
            stack.enter_context(_kept(trees.GenerationTracker, "generation"))
            stack.enter_context(_kept(trees.MarkStepBox, "mark_step_counter"))
        for manager in managers:
            stack.enter_context(_kept(manager, "mode", "running_forwards_with_pending_backwards"))
            if "_run" not in vars(manager):
                manager._run = partial(_launch, manager)
                stack.callback(delattr, manager, "_run")
        yield


def _kept(holder: Any, *names: str) -> Any:
    return assigned(holder, **{name: getattr(holder, name) for name in names})


def _launch(manager: Any, inputs: list[Any], function_id: Any) -> Any:
    return manager.ids_to_funcs[function_id].model(inputs)


class PrivateTrees:
    """Managers and memory pools for code that was compiled for an experiment, apart from the program's."""

    def __init__(self) -> None:
        self._own: dict[int, Any] = {}
        self._steps = 0

    @property
    def are_used(self) -> bool:
        return any(each.tree_manager for each in self._own.values())

    @contextmanager
    def step(self) -> Iterator[None]:
        """Sends the block's calls here, as one step. The outputs of the step before must not be used again."""
        if _TREES not in sys.modules:  # The program has used no CUDA graph.
            yield
            return
        self._steps += 1
        with assigned(sys.modules[_TREES].MarkStepBox, mark_step_counter=-self._steps):
            containers = _containers()  # Autograd's threads share this very dict, so it is changed in place.
            programs = dict(containers)
            containers.clear()
            containers.update(self._own)
            try:
                yield
            finally:
                self._own = dict(containers)
                containers.clear()
                containers.update(programs)

    def close(self) -> None:
        while self._own:
            if manager := self._own.popitem()[1].tree_manager:
                manager.shutdown()
