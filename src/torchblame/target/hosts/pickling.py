"""Takes a call from the user's process to a new one, with the state of torch that decides its result."""

import importlib
import linecache
import marshal
import pickle
import sys
import types
from contextlib import suppress
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from torchblame.target.capture import flags
from torchblame.target.capture.settings import changed_settings
from torchblame.target.compare.reference.ambient import Ambient, accelerators_of
from torchblame.target.patching import resolve


class _MainGlobals(dict[str, Any]):
    """Unpickles as the real globals of `__main__`, since Dynamo looks for a function's globals in its module."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _main_globals, ()


def _main_globals() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def _custom_op(name: str) -> Any:
    return resolve("torch._library.custom_ops:OPDEFS")[name]


def is_compiled(function: object) -> bool:
    return isinstance(function, resolve("torch._dynamo:OptimizedModule")) or _context_of(function) is not None


def _context_of(function: Any) -> Any:
    """Returns Dynamo's context, which holds torch.compile's arguments, if torch.compile returned this function."""
    if not isinstance(function, types.FunctionType) or function.__code__.co_name != "compile_wrapper":
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    return cells["self"].cell_contents if "self" in cells else None


class _Pickler(cloudpickle.Pickler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.globals_ref[id(_main_globals())] = _MainGlobals()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
            return resolve, (f"torch:ops.{value}",)
        if isinstance(value, types.CodeType):  # cloudpickle leaves out the file, and with it every source line.
            return marshal.loads, (marshal.dumps(value),)
        # cloudpickle knows only plain modules, and `torch.ops` and some of `torch.backends` are of other classes.
        if isinstance(value, types.ModuleType) and type(value) is not types.ModuleType:
            path = value.__name__.partition(".")
            return resolve, (f"torch:{path[2]}" if path[0] == "torch" else value.__name__,)
        if isinstance(value, torch.library.CustomOpDef):
            return _custom_op, (value._qualname,)
        if context := _context_of(value):
            return context, (value._torchdynamo_orig_callable,)
        return super().reducer_override(value)


def store(call: object, path: Path) -> None:
    """Pickles the call and torch's state. torch.save keeps which tensors share memory, which plain pickle does not."""
    cells = {name: entry for name, entry in linecache.cache.items() if len(entry) == 4 and entry[1] is None}
    state = list(changed_settings()), flags.all_flags(), Ambient.now(accelerators_of([])), cells
    module = types.SimpleNamespace(__name__="cloudpickle", Pickler=_Pickler, dump=cloudpickle.dump)
    torch.save((call, state), path, pickle_module=module, pickle_protocol=pickle.HIGHEST_PROTOCOL)


def restored(path: str) -> Any:
    """Returns the call that `store` pickled for this same diagnosis, and restores torch's state."""
    call, (settings, statements, ambient, cells) = torch.load(path, weights_only=False)
    linecache.cache.update(cells)
    for module, name, value in settings:
        setattr(importlib.import_module(module), name, value)
    for statement in statements:
        if statement not in flags.all_flags():
            with suppress(RuntimeError):
                exec(statement, {"torch": torch})
    ambient.adopt()
    return call
