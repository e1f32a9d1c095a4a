"""Makes a held program again under one plan, from its export on, and makes its call on copies."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from msgspec import structs
from torch.utils._pytree import tree_map_only

from torchblame.model.decisions.decision import kind_of
from torchblame.model.decisions.kinds import Trait
from torchblame.model.decisions.plan import Plan, Rung, Watch
from torchblame.model.protocol.events import Compared
from torchblame.model.protocol.spec import ProbeSpec
from torchblame.target.agent.reporting import Emit
from torchblame.target.compare import EagerChecker
from torchblame.target.compare.reference.ambient import Ambient, accelerators_of
from torchblame.target.decisions.hooks import in_force
from torchblame.target.frontends.export import attempts
from torchblame.target.frontends.export.attempts import Attempt
from torchblame.target.frontends.export.recipes import follow
from torchblame.target.frontends.export.state import tensors_of
from torchblame.target.hosts.held.recompiling import forget_loaded_kernels
from torchblame.target.patching import assigned


def probe_export(attempt: Attempt, spec: ProbeSpec, emit: Emit) -> None:
    plan, compares = spec.plan, Watch.EAGER in spec.plan.watch
    limits = structs.replace(spec.checks.checking, first=None, every=1, strict=Watch.STRICT in plan.watch)
    checker = EagerChecker(limits, lambda fault: None)

    def make(each: Attempt, action: Callable[[], Any]) -> Any:
        return checker.exported(each, action) if compares and each.is_call else action()

    forget_loaded_kernels()
    with ExitStack() as stack:
        stack.enter_context(assigned(attempts, make=make))
        stack.enter_context(assigned(attempts.under_way, attempt=None))
        stack.enter_context(Ambient.now(accelerators_of([])).again())
        stack.enter_context(_as_before(attempt))
        adapt = (lambda backend, graph: checker.backend(backend, graph.name)) if compares else None
        stack.enter_context(in_force(plan, spec.places, emit, adapt))
        if compares:
            stack.callback(lambda: emit(Compared(os.getpid(), checker.tally)))
        made = follow(attempt.recipe, loader=attempt.loader if _builds_the_same(plan) else None)
        args, kwargs = tree_map_only(torch.Tensor, _copy, (attempt.args, attempt.kwargs))
        (made.module() if hasattr(made, "run_decompositions") else made)(*args, **kwargs)


def _builds_the_same(plan: Plan) -> bool:
    return plan.rung is Rung.FULL and not plan.closed and all(kind_of(id).has(Trait.ASSUMED) for id in plan.off)


def _copy(tensor: Any) -> Any:
    """Keeps the strides, even with gaps in them, since they may be what goes wrong."""
    if tensor.layout is not torch.strided or tensor.is_nested or type(tensor) is not torch.Tensor:
        return tensor.detach().clone()
    memory = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


@contextmanager
def _as_before(attempt: Attempt) -> Iterator[None]:
    """Takes back what the held call wrote. Afterwards its results and the module's buffers are as the job left them."""
    module = attempt.recipe.module
    buffers = [each for each in tensors_of(module).values() if not isinstance(each, torch.nn.Parameter)]
    now = [(each, each.detach().clone()) for each in (*buffers, *(tensor for tensor, _ in attempt.written))]
    attributes = [(each, dict(vars(each))) for each in module.modules()]
    try:
        for tensor, before in attempt.written:
            tensor.data.copy_(before)
        yield
    finally:
        for tensor, values in now:
            if not torch.equal(tensor, values):
                tensor.data.copy_(values)
        for each, before in attributes:
            vars(each).clear()
            vars(each).update(before)
