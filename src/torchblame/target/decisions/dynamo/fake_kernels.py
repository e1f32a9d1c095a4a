"""The compiler relying on what one op's fake kernel promises. `RemedyKind` lists the ways to switch that off."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.remedies import Remedy, RemedyKind, remedies_in
from torchblame.model.source import live_frames, pick_sources
from torchblame.target.decisions.dynamo.frames import graph_break
from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.origins import frames_in, op_name
from torchblame.target.patching import Patch, patches, wrapped


@patches
def hook(board: Switchboard) -> Iterator[Patch]:
    conforming = {remedy.op: remedy for remedy in remedies_in(board.plan.off, RemedyKind.CONFORM)}

    def run_node(original: Callable[..., Any], tracer: Any, node: Any, *args: Any, **kwargs: Any) -> Any:
        if is_taken_out(board, RemedyKind.BREAK, node):
            raise graph_break()
        return original(tracer, node, *args, **kwargs)

    def call(original: Callable[..., Any], op: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Copying the result of a view or of an in-place op would break what its schema declares.
        if str(op) in conforming and not any(result.alias_info for result in op._schema.returns):
            return _conforming(board, conforming[str(op)], functools.partial(original, op), *args, **kwargs)
        return original(op, *args, **kwargs)

    yield wrapped("torch._dynamo.utils:run_node", run_node, takes=("tracer", "node"))
    if conforming:
        yield wrapped("torch._ops:OpOverload.__call__", call)


def is_taken_out(board: Switchboard, how: RemedyKind, node: Any) -> bool:
    """Whether the plan takes this op of Dynamo's graph out in this way."""
    if not board.touches(Kind.FAKE_KERNEL) or not board.steering:
        return False
    sources = pick_sources([*frames_in(node.meta.get("stack_trace") or ""), *live_frames()])
    remedies = remedies_in(board.plan.off, how)
    ids = [remedy.id for remedy in remedies for source in sources[:1] if remedy.covers(op_name(node), source)]
    return bool(ids) and not board.allows(Kind.FAKE_KERNEL, ids)


def _conforming(board: Switchboard, remedy: Remedy, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    real = kernel(*args, **kwargs)
    tensors = [x for x in tree_leaves((args, kwargs, real)) if isinstance(x, torch.Tensor)]
    if board.graph is not None or any(type(x) not in (torch.Tensor, torch.nn.Parameter) for x in tensors):
        return real
    mode = torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
    fake_args, fake_kwargs = tree_map_only(torch.Tensor, mode.from_tensor, (args, kwargs))
    with mode:
        promised = kernel(*fake_args, **fake_kwargs)
    board.allows(Kind.FAKE_KERNEL, [remedy.id])

    def conform(value: Any, promise: Any) -> Any:
        if not isinstance(value, torch.Tensor) or not isinstance(promise, torch.Tensor) or value.shape != promise.shape:
            return value
        length = promise.untyped_storage().nbytes() // promise.element_size()
        return value.new_empty(length).as_strided(value.shape, promise.stride(), promise.storage_offset()).copy_(value)

    return tree_map(conform, real, promised)
