"""Holds what a compiled call returned and did against a rehearsal, as far as that needs no arithmetic."""

import math
import random
from dataclasses import dataclass
from typing import Any

import torch

from torchblame.model.checks.comparison import Value, ValueRole
from torchblame.target.compare.original import objects
from torchblame.target.compare.original.copying import steps_into
from torchblame.target.compare.original.rehearsal import Rehearsal
from torchblame.target.compare.original.variables import UNSET

_NUMBERS = (bool, int, float)
_LONGEST = 40
Path = tuple[int | str, ...]
"""The number of an effect, or -1 for the result, and then the index of an item or the name of an attribute."""


@dataclass(frozen=True)
class Leaf:
    """A tensor, or a number that comes from one, which may differ by rounding."""

    value: Value
    path: Path
    compiled: Any


class Pairing:
    def __init__(self, rehearsal: Rehearsal, result: Any) -> None:
        self._rehearsal = rehearsal
        self._seen: set[tuple[int, int]] = set()
        self.leaves: list[Leaf] = []
        self.mismatch: tuple[Value, str] | None = None
        self.is_of_strings = False
        """Whether the mismatch is one string in place of another."""
        self.is_complete = True
        """Whether no tensor can have been passed over, through which a gradient might come."""
        self._pair(result, rehearsal.result, Value(ValueRole.OUTPUT, ""), (-1,))
        for index, effect in enumerate(rehearsal.effects):
            pair = self._pair_items if effect.is_in_place else self._pair
            pair(effect.read(), effect.eager, Value(ValueRole.STATE, effect.place), (index,))

    def _differ(self, value: Value, compiled: str, eager: str) -> None:
        self.mismatch = self.mismatch or (_named(value), f"compiled {compiled}, eager {eager}")

    def _pair(self, compiled: Any, eager: Any, value: Value, path: Path) -> None:
        original, kind = self._rehearsal.original_of(eager), type(eager)
        if compiled is eager or (original is not UNSET and compiled is original):
            return
        if _is_tensor(compiled) and _is_tensor(eager):
            self.leaves.append(Leaf(_named(value), path, compiled))
        elif kind in _NUMBERS and type(compiled) in _NUMBERS:
            if kind is float and self._rehearsal.fence.tensors.has_read_values:
                self.leaves.append(Leaf(_named(value), path, compiled))
            elif not _are_close(compiled, eager):
                self._differ(value, repr(compiled), repr(eager))
        elif not (_is_comparable(compiled) and _is_comparable(eager)):
            self.is_complete = False
        elif _kind(compiled) != _kind(eager) or (kind in objects.CONSTANTS - {torch.Size} and compiled != eager):
            self.is_of_strings |= not self.mismatch and kind is str and type(compiled) is str
            self._differ(value, _told(compiled), _told(eager))
        elif kind in objects.CONSTANTS - {torch.Size} or (id(compiled), id(eager)) in self._seen:
            return
        elif objects.is_immutable(eager) and kind is not torch.Size:
            if compiled != eager:
                self._differ(value, _told(compiled), _told(eager))
        else:
            self._seen.add((id(compiled), id(eager)))
            self._pair_items(compiled, eager, value, path)
            mine = objects.contents(compiled).attributes
            theirs = objects.contents(eager).attributes
            self.is_complete &= mine.keys() <= theirs.keys()
            for name, each in theirs.items():
                if name in mine:
                    self._pair(mine[name], each, _inner(value, f".{name}"), (*path, name))

    def _pair_items(self, compiled: Any, eager: Any, value: Value, path: Path) -> None:
        mine, theirs = objects.contents(compiled).items, objects.contents(eager).items
        if issubclass(type(eager), random.Random):
            if mine != theirs and compiled is not vars(random)["_inst"]:
                self._differ(value, "leaves the generator in one state", "in another")
        elif len(mine) != len(theirs):
            per_entry = 2 if issubclass(type(eager), dict) else 1
            self._differ(value, f"length {len(mine) // per_entry}", f"length {len(theirs) // per_entry}")
        elif issubclass(type(eager), (set, frozenset)):
            if not all(type(each) in objects.CONSTANTS for each in (*mine, *theirs)):
                self.is_complete = False
            elif set(mine) != set(theirs):
                self._differ(value, _told(set(mine) - set(theirs)), _told(set(theirs) - set(mine)))
        else:
            for index, step in enumerate(steps_into(eager, theirs)):
                self._pair(mine[index], theirs[index], _inner(value, step), (*path, index))


def leaf_of(rehearsal: Rehearsal, path: Path) -> Any:
    """Returns what another rehearsal of the same call has at this path."""
    found = rehearsal.result if path[0] == -1 else rehearsal.effects[int(path[0])].eager
    for step in path[1:]:
        held = objects.contents(found)
        found = held.items[step] if isinstance(step, int) else held.attributes[step]
    return found


def _inner(value: Value, step: str) -> Value:
    return Value(value.role, value.name + step)


def _named(value: Value) -> Value:
    """Names the result as a graph's is named: by its position or its key, or 0 if it is a single one."""
    name = value.name.lstrip(". ")
    if name.startswith("["):
        name = name[1:].replace("]", "", 1)
    return Value(value.role, name or "0")


def _are_close(compiled: float, eager: float) -> bool:
    if type(compiled) is float or type(eager) is float:  # Dynamo may compute with a float as a tensor.
        return math.isclose(compiled, eager, rel_tol=1e-6, abs_tol=1e-12) or (
            math.isnan(compiled) and math.isnan(eager)
        )
    return compiled == eager


def _is_tensor(value: Any) -> bool:
    return issubclass(type(value), torch.Tensor)


def _is_comparable(value: Any) -> bool:
    """Whether both sides must have the same here. Dynamo has stand-ins for iterators, functions and NumPy's values."""
    kind = type(value)
    if kind in objects.CONSTANTS or value is UNSET or _is_tensor(value):
        return True
    return objects.base_of(kind) is not None and kind.__module__.partition(".")[0] not in ("numpy", "torchblame")


def _kind(value: Any) -> str:
    if issubclass(type(value), tuple):
        return "tuple"
    return "Tensor" if _is_tensor(value) else type(value).__name__


def _told(value: Any) -> str:
    if value is UNSET:
        return "unset"
    return repr(value)[:_LONGEST] if type(value) in (*objects.CONSTANTS, set) else f"a {_kind(value)}"
