"""One run of the original on copies: what it returned, and what it did to Python's objects."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch

from torchblame.model.source import Owner
from torchblame.target.compare.original import harmless, objects
from torchblame.target.compare.original.copying import Before, Place, all_same
from torchblame.target.compare.original.fence import Fence
from torchblame.target.compare.original.tensors import Tensors
from torchblame.target.compare.original.variables import UNSET


@dataclass(frozen=True)
class Call:
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Effect:
    place: str
    eager: Any
    """What the rehearsal left there."""
    read: Callable[[], Any]
    """Returns what the program has there now."""
    is_in_place: bool = False
    """Whether it is the items of `eager` that have changed, and not which object is there."""


class Rehearsal:
    def __init__(self, call: Call, before: Before, tensors: Tensors, *, keeps_activations: bool) -> None:
        self._call, self.before = call, before
        self.fence = Fence(before, tensors, keeps_activations=keeps_activations)
        self.result: Any = None

    def run(self) -> "Rehearsal":
        self.result = self.fence.run(self._on_copies)
        return self

    def _on_copies(self) -> Callable[[], Any]:
        copy, call = self.fence.variables.copies.of, self._call
        function = copy(call.function, Place(None, "self"))
        args = [copy(each, Place(None, f"args[{index}]")) for index, each in enumerate(call.args)]
        kwargs = {name: copy(each, Place(None, name)) for name, each in call.kwargs.items()}
        return partial(function, *args, **kwargs)

    def original_of(self, copy: Any) -> Any:
        """Returns the program's object that this one stands for, or UNSET for one that the rehearsal made."""
        return self.fence.variables.copies.originals.get(id(copy), UNSET)

    @cached_property
    def effects(self) -> list[Effect]:
        variables = self.fence.variables
        assigned = [Effect(variable.label, value, variable.read) for variable, value in variables.changed()]
        return assigned + [effect for each in variables.copies.filled for effect in self._effects_on(*each)]

    def _effects_on(self, real: Any, copy: Any, first: objects.Contents) -> Iterator[Effect]:
        now, place = objects.contents(copy), self.before.objects[id(real)][2]
        is_generator = issubclass(type(real), random.Random)
        if not (now.items == first.items if is_generator else all_same(now.items, first.items)):
            yield Effect(str(place), copy, lambda: real, is_in_place=True)
        for name in {**first.attributes, **now.attributes}:
            value = now.attributes.get(name, UNSET)
            if value is not first.attributes.get(name, UNSET) and not _keeps_own_books(real):
                yield Effect(f"{place}.{name}", value, partial(_attribute, real, name))

    def behind_the_fence(self, results: list[Any], inputs: list[Any]) -> list[Any]:
        """Returns the same results, whose backward pass is fenced in too, since it may run hooks."""
        places = [i for i, each in enumerate(results) if isinstance(each, torch.Tensor) and each.requires_grad]
        sources = [each for each in inputs if each.requires_grad]
        if not (places and sources):
            return results
        with torch.enable_grad():
            fenced = dict(zip(places, _Fenced.apply(self.fence, [results[i] for i in places], *sources), strict=True))
        return [fenced.get(index, each) for index, each in enumerate(results)]


def _attribute(real: Any, name: str) -> Any:
    return objects.contents(real).attributes.get(name, UNSET)


def _keeps_own_books(real: Any) -> bool:
    """Whether this is an object of torch's, such as `no_grad()`, that Dynamo imitates and does not run."""
    kind = type(real)
    return harmless.whose(kind.__module__) is Owner.TORCH and not issubclass(kind, (torch.nn.Module, torch.Tensor))


class _Fenced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fence: Fence, results: list[Any], *sources: Any) -> tuple[Any, ...]:
        ctx.set_materialize_grads(False)
        ctx.fence, ctx.results, ctx.sources = fence, results, sources
        return tuple(each.detach() for each in results)

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        pairs = [pair for pair in zip(ctx.results, incoming, strict=True) if pair[1] is not None]
        roots, given = zip(*pairs, strict=True)
        backward = partial(torch.autograd.grad, roots, ctx.sources, given, allow_unused=True)
        return None, None, *ctx.fence.run(lambda: backward)
