"""What an exported program takes for granted about its inputs.

Off: a call that breaks it gets a program exported anew for its own inputs, or its input in the example's layout.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from msgspec import structs
from torch.utils._pytree import tree_leaves
from torch.utils._sympy.printers import PythonPrinter

from torchblame.model.decisions.decision import Decision
from torchblame.model.decisions.kinds import Kind
from torchblame.model.source import distinct, live_frames, pick_sources
from torchblame.target.frontends.export.guards import Guard, Guards
from torchblame.target.frontends.export.recipes import Recipe

_LEAST_ASSUMED = 2
"""torch takes a lower bound of 2 for none, since it reasons as if no size were 0 or 1."""


@dataclass(frozen=True)
class _Example:
    name: str
    value: Any
    """A constant, or the fake tensor that the graph was traced with."""
    order: tuple[int, ...] = ()
    twin: int | None = None
    """The place of an earlier example that is the very same tensor."""

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.value, torch.Tensor)


@dataclass
class Assumptions:
    recipe: Recipe
    guards: Guards = field(default_factory=Guards)
    _examples: list[_Example] = field(default_factory=list)
    _ranges: dict[Any, Any] = field(default_factory=dict)

    def learn_from(self, program: Any) -> None:
        specs = program.graph_signature.input_specs
        nodes = program.graph.find_nodes(op="placeholder")
        own = [node for node, spec in zip(nodes, specs, strict=True) if spec.kind.name == "USER_INPUT"]
        real = tree_leaves((self.recipe.args, self.recipe.kwargs))
        self._ranges = dict(program.range_constraints)
        first: dict[int, int] = {}
        self._examples = []
        for place, (node, given) in enumerate(zip(own, real, strict=False)):
            is_again = isinstance(given, torch.Tensor) and first.setdefault(id(given), place) != place
            twin = first[id(given)] if is_again else None
            self._examples.append(_Example(node.name, node.meta.get("val", given), _order_of(given) or (), twin))

    def leaves(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any] | None:
        """Returns a call's inputs in the example's order, or None if they are not put together like the example."""
        if kwargs.keys() != self.recipe.kwargs.keys():
            return None
        found = tree_leaves((args, {name: kwargs[name] for name in self.recipe.kwargs}))
        return found if len(found) == len(self._examples) else None

    def decisions(self) -> Iterator[Decision]:
        for place, example in enumerate(self._examples):
            yield self._of_input(place)
            if len(example.order) > 1:
                yield self._of_layout(place)
            if example.twin is not None:
                yield self._of_twins(example.twin, place)
        yield from (self._of_guard(number) for number in range(len(self.guards.found)))

    def broken_by(self, leaves: list[Any] | None) -> list[Decision]:
        """Returns those that a program exported for this call would not have made, the most basic first."""
        if leaves is None:
            name, detail = "the structure of the inputs", "this call has other arguments, keywords or containers"
            return [self._broken(self.recipe.decision(Kind.SPECIALIZATION, name, "structure"), detail)]
        if fixed := list(self._fixed(leaves)):
            return fixed
        sizes = {symbol: leaves[place].shape[dim] for symbol, (place, dim) in self.guards.symbols.items()}
        guards = [
            self._broken(self._of_guard(number), f"here {self._values(guard.condition, sizes)}", keeps_lines=True)
            for number, guard in enumerate(self.guards.found)
            if _value(guard.condition, sizes) is sympy.false
        ]
        return guards or list(self._out_of_range(leaves, sizes))

    def laid_out_otherwise(self, leaves: list[Any]) -> Iterator[tuple[int, Decision]]:
        for place, (example, given) in enumerate(zip(self._examples, leaves, strict=True)):
            is_like = example.order and _is_strided(given) and given.dim() == len(example.order)
            if is_like and not given.permute(example.order).is_contiguous():
                detail = f"it is given with strides {given.stride()}, for sizes {tuple(given.shape)}"
                yield place, self._broken(self._of_layout(place), detail)

    def as_the_example(self, place: int, tensor: Any) -> Any:
        order = self._examples[place].order
        return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])

    def _fixed(self, leaves: list[Any]) -> Iterator[Decision]:
        symbolic = set(self.guards.symbols.values())
        for place, (example, given) in enumerate(zip(self._examples, leaves, strict=True)):
            value = example.value
            if not (example.is_tensor and isinstance(given, torch.Tensor)):
                is_kept = isinstance(value, torch.SymInt) or not isinstance(value, (bool, int, float, str, type(None)))
                is_kept = not example.is_tensor and (is_kept or repr(given) == repr(value))
            else:
                is_kept = (given.dim(), given.dtype, given.device.type) == (value.dim(), value.dtype, value.device.type)
                is_kept = is_kept and not any(
                    isinstance(size, int) and (place, dim) not in symbolic and size != given.shape[dim]
                    for dim, size in enumerate(value.shape)
                )
            if not is_kept:
                yield self._broken(self._of_input(place), f"here it is {self._described(given)}")
            elif example.twin is not None and given is not leaves[example.twin]:
                yield self._broken(self._of_twins(example.twin, place), "here they are two", keeps_lines=True)

    def _out_of_range(self, leaves: list[Any], sizes: dict[Any, int]) -> Iterator[Decision]:
        """Yields the inputs with a size outside its declared range, or unlike another that was declared equal."""
        for place, (example, given) in enumerate(zip(self._examples, leaves, strict=True)):
            for size, actual in zip(example.value.shape, given.shape, strict=True) if example.is_tensor else ():
                if not isinstance(size, torch.SymInt):
                    continue
                bounds, wanted = self._ranges.get(size.node.expr), _value(size.node.expr, sizes)
                detail = f"here it is {self._described(given)}"
                if bounds and (actual > bounds.upper or max(actual, _LEAST_ASSUMED) < bounds.lower):
                    detail += f", and {self._text(size.node.expr)} may be {bounds.lower} to {bounds.upper}"
                elif wanted is None or not wanted.is_number or wanted == actual:
                    continue
                yield self._broken(self._of_input(place), detail)
                break

    def _of_input(self, place: int) -> Decision:
        example = self._examples[place]
        advice = "Export with an example like this call's"
        advice += ", or declare each size that varies, and its range, in dynamic_shapes." if example.is_tensor else "."
        name = f"{example.name} is {self._described(example.value)}"
        return self.recipe.decision(Kind.SPECIALIZATION, name, example.name, advice=(advice,))

    def _of_twins(self, *places: int) -> Decision:
        names = [self._examples[place].name for place in places]
        name = f"{' and '.join(names)} are the same tensor (aliases), as in the example"
        advice = "Export with a tensor of its own for each input."
        return self.recipe.decision(Kind.SPECIALIZATION, name, "is".join(names), advice=(advice,))

    def _of_layout(self, place: int) -> Decision:
        example = self._examples[place]
        is_plain = list(example.order) == sorted(example.order)
        layout = "is contiguous" if is_plain else f"has its dimensions in the order {example.order} in memory"
        advice = f"Pass {example.name}.contiguous()" if is_plain else f"Pass {example.name} with the example's strides"
        advice += ", or export with an example that is laid out like the real inputs."
        return self.recipe.decision(Kind.INPUT_LAYOUT, f"{example.name} {layout}", example.name, advice=(advice,))

    def _of_guard(self, number: int) -> Decision:
        guard = self.guards.found[number]
        kind, advice = _kind_of(guard)
        name = self._text(guard.condition) + (f", for {asker}" if (asker := guard.op or guard.expression) else "")
        ops, source = tuple(filter(None, [guard.op])), guard.source or self.recipe.source
        key = self._text(guard.condition).replace(" ", "").replace("//", "_div_").replace("/", "_over_")
        return self.recipe.decision(kind, name, key, ops=ops, source=source, advice=(advice,))

    def _broken(self, decision: Decision, detail: str, *, keeps_lines: bool = False) -> Decision:
        call = pick_sources(live_frames())
        source = distinct([*decision.source, *call] if keeps_lines else [*call, *decision.source])
        return structs.replace(decision, detail=detail, source=source, is_broken=True)

    def _text(self, expression: Any) -> str:
        known = {symbol: at for symbol, at in self.guards.symbols.items() if at[0] < len(self._examples)}
        names = {symbol: f"{self._examples[place].name}.size({dim})" for symbol, (place, dim) in known.items()}
        return written(expression, names)

    def _values(self, expression: Any, sizes: dict[Any, int]) -> str:
        symbols = sorted(expression.free_symbols, key=self.guards.symbols.__getitem__)
        return " and ".join(f"{self._text(symbol)} is {sizes[symbol]}" for symbol in symbols)

    def _described(self, value: Any) -> str:
        if not isinstance(value, torch.Tensor):
            return "any integer" if isinstance(value, torch.SymInt) else repr(value)[:60]
        sizes = (self._text(size.node.expr) if isinstance(size, torch.SymInt) else str(size) for size in value.shape)
        return f"{str(value.dtype).removeprefix('torch.')}[{', '.join(sizes)}] on {value.device.type}"


def written(expression: Any, names: dict[Any, str]) -> str:
    """Returns the expression as Python, with these names for its symbols."""

    class Printer(PythonPrinter):
        def _print_Symbol(self, symbol: Any) -> str:
            return names.get(symbol, symbol.name)

    return str(Printer().doprint(expression))


def _kind_of(guard: Guard) -> tuple[Kind, str]:
    if guard.fixes_a_size:
        how = "with ops that take any size" if guard.op else "so that Python does not need the size as a number"
        return Kind.SPECIALIZATION, f"Write this line {how}, or export one program for each size."
    if guard.op:
        return Kind.EXPORT_GUARD, (
            "Leave such inputs out of the declared range, or write this line so that it does not have to tell them "
            "apart: give sizes in full in place of -1, and expand in place of broadcasting."
        )
    return Kind.BRANCH, "Choose with torch.cond, or export one program for each side of the branch."


def _value(expression: Any, sizes: dict[Any, int]) -> Any:
    try:
        return expression.xreplace({symbol: sympy.Integer(size) for symbol, size in sizes.items()})
    except (ZeroDivisionError, AssertionError):  # It was noted under an earlier guard, which is broken too.
        return None


def _is_strided(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested


def _order_of(value: Any) -> tuple[int, ...] | None:
    """Returns a dense tensor's dimensions from the outermost to the innermost."""
    if not _is_strided(value) or not value.dim():
        return None
    order = range(value.dim()) if value.is_contiguous() else sorted(range(value.dim()), key=lambda d: -value.stride(d))
    return tuple(order) if value.permute(*order).is_contiguous() else None
