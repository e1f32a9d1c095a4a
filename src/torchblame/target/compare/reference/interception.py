"""A dispatch mode that sees the same ops in every grad mode, and inside higher-order ops and wrapper subclasses."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torchblame.target.compare.copies.widening import materialized
from torchblame.target.compare.reference.graphs import is_dry_run
from torchblame.target.crossref.fakes.operators import is_higher_order, operator_of

Site = tuple[Any, int]
"""An op and how often it was met before, which pairs the ops of two runs of one graph."""


class Interceptor(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._met: Counter[Any] = Counter()

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)

    def enter_wrapper(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Leaves an op on a wrapper subclass to that class. The ops that it runs on its parts come back here."""
        return NotImplemented

    def site(self, op: Any) -> Site:
        self._met[op] += 1
        return op, self._met[op]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("non_blocking"):  # The result may be read at once.
            kwargs = kwargs | {"non_blocking": False}
        if is_higher_order(op):
            return op(*tree_map_only(torch.fx.GraphModule, self._inside, materialized(args)), **kwargs)
        if is_dry_run():  # DTensor works out shapes on fake tensors, unless it has them cached.
            return op(*args, **kwargs)
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return self.enter_wrapper(op, args, kwargs)
        # Only inference mode lets a composite op come this far.
        if torch.is_inference_mode_enabled() and operator_of(op).composite:
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        return self.run(op, args, kwargs)

    def _inside(self, graph: Any) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            with self:
                return graph(*args)

        return run


class DtypeRecorder(Interceptor):
    """Adds the dtype of every result to a set."""

    def __init__(self, seen: set[Any]) -> None:
        super().__init__()
        self.seen = seen

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        self.seen.update(leaf.dtype for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        return result


def base_name(op: Any) -> str:
    """Returns the name that all overloads of an op and its in-place form share."""
    return str(op.overloadpacket.__name__).removesuffix("_")


def argument(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str) -> Any:
    """Returns the value of a parameter in this call, or None if the op has no such parameter."""
    for position, parameter in enumerate(op._schema.arguments):
        if parameter.name == name:
            return args[position] if position < len(args) else kwargs.get(name, parameter.default_value)
    return None
