"""Higher-order ops as plain Python around their bodies.

torch's own kernels refuse to run under a dispatch mode, and trace their bodies anew for every backward pass. A region
has no eager backward at all. In this form a mode sees each op of each iteration, and autograd records it as usual.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from torchblame.target.higher_order.bodies import higher_order_name
from torchblame.target.higher_order.launches import LAUNCH, in_traced_dtypes
from torchblame.target.patching import resolve

Function = Callable[..., Any]

_SPARE_ITERATIONS = 100


def made_plain(gm: Any) -> Any:
    """Replaces the higher-order ops of a graph, and of those nested in it, by their plain forms. Returns the graph."""
    names = {*_plain_forms(), LAUNCH}
    for module in [module for module in gm.modules() if isinstance(module, torch.fx.GraphModule)]:
        if calls := [node for node in module.graph.nodes if higher_order_name(node) in names]:
            for node in calls:
                node.target = _standing_in(node)
            module.recompile()
    return gm


def _standing_in(node: Any) -> Function:
    """Returns the plain form of the node's op, which it has as `__wrapped__`."""
    op = node.target
    if op.name() == LAUNCH:
        return functools.update_wrapper(in_traced_dtypes(node), op, assigned=(), updated=())
    plain = _plain_forms()[op.name()]
    tracked = [getattr(each, "requires_grad", False) for each in tree_leaves(node.meta.get("example_value"))]

    def plainly(*args: Any, **kwargs: Any) -> Any:
        # Python cannot branch on a fake or a batch, and flex_attention's own backward knows of empty rows.
        is_fake = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
        if is_fake or torch._C._are_functorch_transforms_active() or (plain is attention and not _is_under_a_mode()):
            return op(*args, **kwargs)
        results = plain(*args)
        return tuple(map(_tracked_if, tracked, results)) if len(tracked) == len(results) else results

    return functools.update_wrapper(plainly, op, assigned=(), updated=())


def _tracked_if(wanted: bool, result: Any) -> Any:
    """Makes a result require grad if the op's own does, which it may although it depends on no input that does."""
    if wanted and torch.is_grad_enabled() and not result.requires_grad:
        return result.detach().requires_grad_().clone()
    return result


def _is_under_a_mode() -> bool:
    return bool(torch._C._len_torch_dispatch_stack())


def _cond(condition: Any, if_true: Function, if_false: Function, operands: Sequence[Any]) -> Any:
    return (if_true if condition else if_false)(*operands)


def _region(body: Function, _identifier: str, *operands: Any) -> Any:
    return body(*operands)


def _scan(body: Function, carry: Sequence[Any], xs: Sequence[Any], shared: Sequence[Any]) -> Any:
    rows = []
    for items in zip(*(x.unbind() for x in xs), strict=True):
        results = body(*carry, *items, *shared)
        carry = results[: len(carry)]
        rows.append(results[len(carry) :])
    return (*carry, *_stacked(rows))


def _map(body: Function, xs: Sequence[Any], shared: Sequence[Any]) -> Any:
    return _scan(body, (), xs, shared)


def _associative_scan(combine: Function, xs: Sequence[Any], shared: Sequence[Any]) -> Any:
    """Combines each element with the one 1, 2, 4 and so on places before it, so that rounding grows as in a tree."""
    distance = 1
    while distance < len(xs[0]):
        combined = combine(*(x[:-distance] for x in xs), *(x[distance:] for x in xs), *shared)
        xs = [torch.cat([x[:distance], later]) for x, later in zip(xs, combined, strict=True)]
        distance *= 2
    return tuple(x.clone() for x in xs)


def _stacked(rows: Sequence[Sequence[Any]]) -> list[Any]:
    return [None if column[0] is None else torch.stack(column) for column in zip(*rows, strict=True)]


class _WhileLoop:
    """One loop of a graph. A mode that adds noise may keep it from ever converging, so under a mode it has a limit."""

    longest: int | None = None

    def __call__(self, condition: Function, body: Function, carry: Sequence[Any], shared: Sequence[Any]) -> Any:
        limit = 4 * self.longest + _SPARE_ITERATIONS if self.longest is not None and _is_under_a_mode() else None
        count = 0
        while condition(*carry, *shared):
            if count == limit:
                raise RuntimeError(f"while_loop has not ended after {count} iterations, as it does in eager")
            carry, count = body(*carry, *shared), count + 1
        if limit is None:
            self.longest = max(count, self.longest or 0)
        return tuple(each.clone() if isinstance(each, torch.Tensor) and not count else each for each in carry)


def attention(query: Any, key: Any, value: Any, *rest: Any) -> Any:
    """Computes flex_attention with the whole matrix of scores."""
    device = query.device.type
    if torch.is_autocast_enabled(device):
        narrow = torch.get_autocast_dtype(device)
        query, key, value = (x if x.dtype is torch.float64 else x.to(narrow) for x in (query, key, value))
    with torch.autocast(device, enabled=False):
        return resolve("torch._higher_order_ops.flex_attention:sdpa_dense")(query, key, value, *rest)


def _plain_forms() -> dict[str, Function]:
    return {
        "cond": _cond,
        "while_loop": _WhileLoop(),
        "scan": _scan,
        "map_impl": _map,
        "associative_scan": _associative_scan,
        "invoke_subgraph": _region,
        "flex_attention": attention,
    }
