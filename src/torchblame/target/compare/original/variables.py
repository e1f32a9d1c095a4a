"""Globals, closure cells, defaults and class attributes, which a function reaches without being given them.

They cannot be copied with the function, so they point to copies while a rehearsal runs, and are then put back.
"""

import builtins
import dis
import functools
import itertools
import types
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from torchblame.model.source import Owner
from torchblame.target.compare.original import harmless
from torchblame.target.compare.original.copying import Before, Copies, Place
from torchblame.target.compare.original.stopping import Stop, Withheld
from torchblame.target.compare.original.tensors import Tensors

UNSET: Any = object()
_SET_OPERATORS = ("BINARY_AND", "BINARY_OR", "BINARY_SUBTRACT", "BINARY_XOR")
"""As Python 3.10 names them."""


class Variable(NamedTuple):
    holder: Any
    """A dict of globals or of a function's attributes, a class, a cell or a function."""
    name: str
    label: str

    @property
    def key(self) -> tuple[int, str]:
        return id(self.holder), self.name

    def read(self) -> Any:
        if type(self.holder) in (types.CellType, types.FunctionType):
            try:
                return getattr(self.holder, self.name)
            except ValueError:
                return UNSET
        return _names_in(self.holder).get(self.name, UNSET)

    def write(self, value: Any) -> None:
        holder, name = self.holder, self.name
        base: Any = type if isinstance(holder, type) else type(holder)
        if isinstance(holder, dict) and value is UNSET:
            del holder[name]
        elif isinstance(holder, dict):
            holder[name] = value
        elif value is UNSET:
            base.__delattr__(holder, name)
        else:
            base.__setattr__(holder, name, value)


def _names_in(holder: Any) -> Any:
    return holder if isinstance(holder, dict) else vars(holder)


class Mentions(NamedTuple):
    globals: tuple[str, ...]
    imports: tuple[str, ...]
    names: frozenset[str]
    """All that may be the name of an attribute."""
    catches_everything: bool
    """Whether it could swallow a stop, and try again for ever."""
    makes_sets: bool


@functools.lru_cache(maxsize=4096)
def mentions(code: types.CodeType) -> Mentions:
    steps = [each for each in dis.get_instructions(code) if each.opname != "NOP"]
    named = [(each.opname, each.argval) for each in steps if each.opcode in dis.hasname]
    handlers = {each.argval for each in steps if each.opname == "SETUP_FINALLY"}  # Python 3.10
    handlers |= {then.offset for each, then in itertools.pairwise(steps) if each.opname == "PUSH_EXC_INFO"}
    has_bare_except = any(each.opname == "POP_TOP" and each.offset in handlers for each in steps)
    has_literal = any(each.opname == "BUILD_SET" or type(each.argval) is frozenset for each in steps)
    combines_keys = "keys" in code.co_names and any(
        each.argrepr in ("&", "|", "-", "^") or each.opname in _SET_OPERATORS for each in steps
    )
    return Mentions(
        tuple(dict.fromkeys(name for op, name in named if op.endswith("_GLOBAL") or op == "LOAD_NAME")),
        tuple(name for op, name in named if op == "IMPORT_NAME"),
        frozenset({*code.co_names, *(each for each in code.co_consts if isinstance(each, str))}),
        has_bare_except or "BaseException" in code.co_names,
        has_literal or combines_keys or not {"set", "frozenset"}.isdisjoint(code.co_names),
    )


def _is_bookkeeping(name: str) -> bool:
    """Whether Python or Dynamo keeps this attribute of a class or a function for itself."""
    return (name.startswith("_") and name.endswith("_")) or name.startswith(("_abc_", "_torchdynamo", "_dynamo"))


class Variables:
    """Points each variable to a copy just before the first function that mentions it runs."""

    def __init__(
        self, before: Before, tensors: Tensors, stop: Stop, paused: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._before, self._stop, self._paused = before, stop, paused
        self.copies = Copies(before, tensors, stop, self._share)
        self.lent: dict[tuple[int, str], tuple[Variable, Any]] = {}
        """Each variable, and the copy that it got."""
        self.left: dict[tuple[int, str], Any] = {}
        """What the rehearsal left in each."""
        self.makes_sets = False
        """Whether the order of some strings may come from their hashes, which Dynamo does not go by."""
        self._live: dict[tuple[int, str], Any] = {}
        """The program's own values, while they are away."""
        self._namespaces: dict[int, tuple[Any, str, dict[str, Any]]] = {}
        self._library_classes: list[type] = []
        self._names: set[str] = set()
        self._closures: dict[types.CodeType, list[Any]] = {}
        self._known: set[types.CodeType] = set()
        self._entered: set[tuple[types.CodeType, int]] = set()

    def entering(self, frame: types.FrameType, whom: Owner) -> None:
        code = frame.f_code
        if code in self._closures:
            for function in self._closures.pop(code):
                for name, cell in zip(code.co_freevars, function.__closure__, strict=True):
                    self._lend(Variable(cell, "cell_contents", name))
            _ = frame.f_locals  # Python may write these back to the cells, so they must be up to date.
        if harmless.is_trusted(whom) or (code, id(frame.f_globals)) in self._entered:
            return
        if code not in self._known and (whom is Owner.USER or set(code.co_freevars) - {"__class__"}):
            self._stop(f"has torch call {code.co_name}, which may hold objects that were not copied")
        found = mentions(code)
        if found.catches_everything:
            self._stop(f"catches every exception in {code.co_name}")
        self.makes_sets |= found.makes_sets
        for name in found.imports if whom is Owner.USER else ():
            if name.partition(".")[0] not in harmless.SHARED_MODULES:
                self._stop(f"imports {name}")
        self._known.update(each for each in code.co_consts if isinstance(each, types.CodeType))
        for name in found.globals:
            self._lend(Variable(frame.f_globals, name, name), vars(builtins).get(name, UNSET))
        new, self._names = found.names - self._names, self._names | found.names
        for kind in list(self._library_classes):
            self._lend_attributes(kind, new)
        self._entered.add((code, id(frame.f_globals)))

    def lend_again(self) -> None:
        """Brings back what an earlier part of the rehearsal left, as for its backward pass."""
        self._namespaces = {
            key: (each, label, dict(_names_in(each))) for key, (each, label, _) in self._namespaces.items()
        }
        for key, (variable, _) in self.lent.items():
            self._live[key] = variable.read()
            if self.left[key] is not self._live[key]:
                variable.write(self.left[key])

    def put_back(self) -> None:
        for holder, label, found in self._namespaces.values():
            now = _names_in(holder)
            for name in {*found, *now}:
                variable, value = Variable(holder, name, f"{label}.{name}"), found.get(name, UNSET)
                if variable.key not in self.lent and now.get(name, UNSET) is not value:
                    self.lent[variable.key], self._live[variable.key] = (variable, value), value
        for key, value in self._live.items():
            variable = self.lent[key][0]
            self.left[key] = variable.read()
            if self.left[key] is not value:
                variable.write(value)
        self._live.clear()

    def changed(self) -> list[tuple[Variable, Any]]:
        """Returns the variables that the rehearsal assigned to, with their new values."""
        return [
            (variable, self.left[key])
            for key, (variable, given) in self.lent.items()
            if self.left[key] is not given and not variable.name.startswith("__")
        ]

    def _lend(self, variable: Variable, builtin: Any = UNSET) -> None:
        key = variable.key
        if key in self.lent:
            return
        self._live[key] = live = variable.read()
        self.lent[key] = variable, live
        value, place = self._before.variables.setdefault(key, live), Place(None, variable.label)
        if value is not UNSET:
            value = self.copies.of(value, place)
        elif builtin is not UNSET and (made := self.copies.of(builtin, place)) is not builtin:
            value = made
        self.lent[key] = variable, value
        if value is not live:
            variable.write(value)

    def _lend_attributes(self, holder: Any, names: Any) -> None:
        label = self._namespaces[id(holder)][1]
        for name in [name for name in _names_in(holder) if name in names and not _is_bookkeeping(name)]:
            self._lend(Variable(holder, name, f"{label}.{name}"))

    def _share(self, real: Any) -> Any:
        if isinstance(real, types.ModuleType):
            is_shared = real.__name__.partition(".")[0] in harmless.SHARED_MODULES
            return real if is_shared else _module_view(real, self._in_module)
        if not isinstance(real, type):
            self._share_function(real)
        elif harmless.is_native(real):
            return real if harmless.is_harmless_class(real) else Withheld(self._stop, f"uses the class {real.__name__}")
        elif any("__del__" in vars(kind) for kind in real.__mro__):
            return Withheld(self._stop, f"uses the class {real.__name__}, which has a finalizer")
        else:
            for kind in real.__mro__:
                self._share_class(kind)
        return real

    def _share_class(self, kind: type) -> None:
        if id(kind) in self._namespaces or harmless.is_trusted(whom := harmless.whose(kind.__module__)):
            return
        self._namespaces[id(kind)] = kind, kind.__name__, dict(vars(kind))
        self._share(type(kind))
        for name, value in list(vars(kind).items()):
            if name.endswith("__") and type(value) in (types.FunctionType, staticmethod, classmethod, property):
                self._lend(Variable(kind, name, f"{kind.__name__}.{name}"))
        if whom is Owner.USER:
            self._lend_attributes(kind, vars(kind))
        else:
            self._library_classes.append(kind)
            self._lend_attributes(kind, {*self._names, "forward", "backward", "setup_context"})

    def _share_function(self, function: Any) -> None:
        code, name = function.__code__, function.__name__
        self._known.add(code)
        if function.__closure__:
            self._closures.setdefault(code, []).append(function)
        if not harmless.is_trusted(harmless.whose_code(code, function.__globals__)):
            self._namespaces[id(vars(function))] = vars(function), name, dict(vars(function))
            self._lend_attributes(vars(function), vars(function))
            for defaults in ("__defaults__", "__kwdefaults__"):
                if getattr(function, defaults):
                    self._lend(Variable(function, defaults, f"{name}.{defaults}"))

    def _in_module(self, module: types.ModuleType, name: str, is_written: bool) -> Any:
        """Returns an attribute of a module. Only those of the user's own modules can be written to."""
        variable = Variable(vars(module), name, f"{module.__name__}.{name}")
        with self._paused():
            if variable.key in self.lent or harmless.whose(module.__name__) is Owner.USER:
                self._lend(variable)
                return variable.read()
            if is_written or variable.read() is UNSET:
                self._stop(f"uses {variable.label}")
            return self.copies.of(variable.read(), Place(None, variable.label))


def _module_view(module: types.ModuleType, read: Callable[[types.ModuleType, str, bool], Any]) -> Any:
    """Returns a stand-in for a module, whose attributes are copies."""

    class ModuleView:
        def __getattr__(self, name: str) -> Any:
            if (value := read(module, name, False)) is UNSET:
                raise AttributeError(name)
            return value

        def __setattr__(self, name: str, value: Any) -> None:
            read(module, name, True)
            vars(module)[name] = value

    return ModuleView()
