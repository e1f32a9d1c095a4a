"""Which calls to rehearse: ever fewer as the job goes on, and those before which something has changed."""

import itertools
import types
from collections import Counter, OrderedDict
from typing import Any

import torch

from torchblame.target.compare.original import objects
from torchblame.target.compare.original.rehearsal import Call, Rehearsal
from torchblame.target.compare.original.variables import Variable

_MOST_VALUES = 30_000
_MOST_ITEMS = 256
_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})
_TABLES = frozenset({dict, OrderedDict, set})


class Schedule:
    """It goes by the program's state and never by time, so that every probe rehearses the same calls."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._variables: dict[tuple[int, str], Variable] = {}
        self._last: dict[int, Any] = {}
        self._changes: Counter[int] = Counter()
        self._firsts = self._repeats = 0
        self.is_large = False

    def is_due(self, call: Call, number: int) -> bool:
        now, before = self._outline(call), self._last
        self._last = now
        changed = [] if now == before else [key for key, value in now.items() if before.get(key, value) != value]
        self._changes.update(changed)
        if number <= (2 if self.is_large else 4) or _is_power(number, 16 if self.is_large else 2):
            return True
        counts = {self._changes[key] for key in changed}
        if 1 in counts and self._firsts < 16 + number // 64:
            self._firsts += 1
            return True
        if not self.is_large and any(_is_power(count, 2) for count in counts) and self._repeats < 8 + number // 64:
            self._repeats += 1
            return True
        return False

    def learn(self, call: Call, rehearsal: Rehearsal) -> None:
        """Watches from now on what this rehearsal could read. Cells are not kept, since they would keep the model."""
        self._names |= rehearsal.fence.names
        for key, (variable, _) in rehearsal.fence.variables.lent.items():
            if isinstance(variable.holder, (dict, type)) and variable.name in self._names:
                self._variables[key] = variable
        self._last = self._outline(call)

    def _outline(self, call: Call) -> dict[int, Any]:
        """Returns a mark for each value that the call may read, under a hash of the way to it."""
        marks: dict[int, Any] = {0: (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"))}
        for key, value in (*enumerate(call.args), *call.kwargs.items()):
            if type(value) is torch.Tensor and not value.is_nested:
                marks[hash((0, key))] = value.shape, value.dtype, value.requires_grad
        waiting = [(1, call.function), (2, call.args), (3, call.kwargs)]
        waiting += [(hash(key), variable.read()) for key, variable in self._variables.items()]
        seen, constants = set(), objects.CONSTANTS
        for place, value in waiting:
            kind = type(value)
            if kind in constants:
                marks[place] = value if value == value else "nan"
            elif kind in _TENSORS or id(value) in seen or len(waiting) > _MOST_VALUES:
                marks[place] = id(kind)
            else:
                seen.add(id(value))
                mark, inside = self._opened(value, kind)
                # Most attributes of a module are empty tables of hooks, which cost nothing but a count.
                full = [(hash((place, step)), each) for step, each in inside if type(each) not in _TABLES or each]
                marks[place] = mark, len(full)
                waiting += full
        return marks

    def _opened(self, value: Any, kind: type) -> tuple[Any, list[tuple[Any, Any]]]:
        """Returns a mark for the value itself, and the values in it."""
        if issubclass(kind, dict):
            pairs = itertools.islice(dict.items(value), _MOST_ITEMS)
            inside = [(key if type(key) in (str, int) else index, each) for index, (key, each) in enumerate(pairs)]
            return (dict.__len__(value), *(step for step, _ in inside)), inside
        if kind in (list, tuple):
            return len(value), list(enumerate(value[:_MOST_ITEMS]))
        if kind is set:
            return len(value), []
        if kind is types.MethodType:
            return id(kind), [(0, value.__func__), (1, value.__self__)]
        if kind is types.FunctionType:
            cells = (Variable(cell, "cell_contents", "").read() for cell in value.__closure__ or ())
            return id(value.__code__), list(enumerate([value.__defaults__, *cells]))
        if issubclass(kind, (torch.Tensor, types.ModuleType)) or objects.base_of(kind) is None:
            return id(value if issubclass(kind, (type, types.BuiltinFunctionType)) and _is_unbound(value) else kind), []
        named = [pair for pair in objects.instance_dict(value).items() if pair[0] in self._names]
        return (id(kind), len(named)), named


def _is_unbound(value: Any) -> bool:
    return isinstance(value, type) or bool(value.__module__)


def _is_power(number: int, base: int) -> bool:
    while number % base == 0:
        number //= base
    return number == 1
