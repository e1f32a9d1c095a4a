"""Checks a whole function or module against its compiled form, which also shows faults in Dynamo's tracing."""

import copy
import functools
import random
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_structure, tree_unflatten

from torchblame.debug_log import swallowed
from torchblame.model.checks.comparison import NotCompared
from torchblame.target.compare.call import Comparison, begin
from torchblame.target.compare.copies.trees import named_leaves
from torchblame.target.compare.ledger import Ledger
from torchblame.target.compare.reference.ambient import never_traced
from torchblame.target.compare.reference.collectives import has_process_group
from torchblame.target.compare.reference.cuda_graphs import is_capturing
from torchblame.target.compare.subject import Inputs, Subject


def check_whole(ledger: Ledger, name: str, original: Any, compiled: Callable[..., Any]) -> Callable[..., Any]:
    subject = Subject(name)

    @torch.compiler.disable
    def prepare(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Comparison | None:
        if (number := ledger.admit(name, NotCompared.CAPTURING if is_capturing() else None, whole=True)) is None:
            return None
        try:
            inputs = _inputs(original, args, kwargs)
        except Exception:
            swallowed("copying the inputs of a callable")
            ledger.forward(NotCompared.UNCOPYABLE, name)
            return None
        subject.communicates = has_process_group()
        return begin(ledger, subject, number, inputs)

    @torch.compiler.disable
    def finish(comparison: Comparison, result: Any) -> None:
        comparison.finish(_leaves(result))

    @never_traced
    def checked(*args: Any, **kwargs: Any) -> Any:
        if (comparison := None if torch.compiler.is_compiling() else prepare(args, kwargs)) is None:
            return compiled(*args, **kwargs)
        with comparison:
            result = compiled(*args, **kwargs)
        finish(comparison, result)
        return result

    return functools.update_wrapper(checked, original, updated=())


def _leaves(result: Any) -> list[Any]:
    return [leaf for _, leaf in named_leaves(result)]


def _inputs(original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
    module = getattr(original, "__self__", original)
    state = {}
    if isinstance(module, torch.nn.Module):
        state = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    given = {"args": args, "kwargs": kwargs, "self": state}
    leaves, structure = named_leaves(given), tree_structure(given)
    tensors = {name: leaf for name, leaf in leaves if isinstance(leaf, torch.Tensor)}
    others = copy.deepcopy({name: leaf for name, leaf in leaves if name not in tensors})
    order, tensor_names, python_random = [name for name, _ in leaves], list(tensors), random.getstate()

    def eager(copies: list[Any]) -> list[Any]:
        values = copy.deepcopy(others) | dict(zip(tensor_names, copies, strict=True))
        call = tree_unflatten([values[name] for name in order], structure)
        programs_random = random.getstate()
        random.setstate(python_random)
        try:
            if not call["self"]:
                return _leaves(original(*call["args"], **call["kwargs"]))
            held = {f"module.{name}": tensor for name, tensor in call["self"].items()}
            return _leaves(torch.func.functional_call(_Caller(module, original), held, call["args"], call["kwargs"]))
        finally:
            random.setstate(programs_random)

    return Inputs(list(tensors.values()), tensor_names, eager)


class _Caller(torch.nn.Module):
    """Lets `functional_call` lend a module other tensors while any of its methods runs."""

    def __init__(self, module: Any, function: Callable[..., Any]) -> None:
        super().__init__()
        self.module = module
        self.forward = lambda *args, **kwargs: function(*args, **kwargs)
