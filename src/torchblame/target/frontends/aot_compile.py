"""`torch.compile(...).aot_compile`, in which Dynamo traces first and the backend is called afterwards."""

import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from torchblame.model.decisions.plan import Rung
from torchblame.model.front_ends import FrontEnd
from torchblame.target.decisions.switchboard import Switchboard, borrowing_dynamo
from torchblame.target.frontends import handed
from torchblame.target.frontends.doors import Door, hooked
from torchblame.target.frontends.stored import destination, made_elsewhere, token
from torchblame.target.patching import Patch, assigned, patches, resolve, wrapped

Call = Callable[..., Any]
_TYPES = "torch._dynamo.aot_compile_types"
_CHECKED = "_torchblame_checked"


@dataclass
class _Checked:
    """A graph's code behind the plan's checks."""

    call: Call | None = None
    own: Any = None
    """What the program's backend made of it, or what has since been loaded. None if the plan did without that."""

    def attach(self, function: Any, own: Any) -> Any:
        def call(*args: Any) -> Any:
            assert self.call
            with assigned(self, own=own):
                return self.call(*args)

        artifacts = function._artifacts
        function.fn = artifacts.runtime_env.forward_callable(
            artifacts.backend_id, call, extra_globals=function._extra_globals
        )
        setattr(function, _CHECKED, self)
        return function


class Uncompiled:
    """Stands in for a function that was compiled ahead of time, in a run with no compiler."""

    def __init__(self, target: Any) -> None:
        self.fn = resolve("torch._dynamo.convert_frame:get_traced_fn")(target)[0]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.fn(*args, **kwargs)

    def guard_check(self, /, *args: Any, **kwargs: Any) -> bool:
        return True

    def disable_guard_check(self) -> None:
        """It has none."""

    def save_compiled_function(self, *args: Any, **kwargs: Any) -> Any:
        return resolve(Door.SAVE_FUNCTION.value)(self, *args, **kwargs)

    @classmethod
    def serialize(cls, *args: Any, **kwargs: Any) -> Any:
        return resolve(Door.SERIALIZE_FUNCTION.value)(*args, **kwargs)


@patches
def hook(board: Switchboard) -> Iterator[Patch]:
    saved: dict[int, Callable[[Call], Any]] = {}
    """By the hash of its bytes, how to load a function that was saved here."""

    def aot_compile(original: Call, model: Any, example_inputs: Any, hooks: Any, backend: Any, **options: Any) -> Any:
        if board.plan.rung is Rung.NONE:
            return Uncompiled(model)
        checked = _Checked()
        code = resolve("torch._dynamo.convert_frame:get_traced_fn")(model)[0].__code__

        def planned(gm: Any, examples: list[Any]) -> Any:
            def as_written() -> Call:
                checked.own = _serializable(backend, backend(gm, examples))
                return lambda *args: checked.own(*args)

            graph = handed.named(board, FrontEnd.AOT_COMPILE, code, gm, {})
            graph.backend = backend, {}
            is_whole = board.plan.rung is Rung.FULL and not handed.is_split(board)
            with torch._functorch.config.patch({} if is_whole else _unbundled()):
                checked.call = handed.compiled(board, graph, gm, examples, as_written)
            can_be_saved = isinstance(checked.own, resolve(f"{_TYPES}:SerializableCallable"))
            return checked.own if can_be_saved or (checked.own and not board.scratch) else _placeholder()

        def capture(original: Call, *args: Any, **kwargs: Any) -> Any:
            with borrowing_dynamo(), handed.compiling(board):
                return original(*args, **kwargs)

        vars(planned)["compiler_name"] = getattr(backend, "compiler_name", "unknown")
        with wrapped("torch._dynamo.convert_frame:fullgraph_capture", capture):
            function = original(model, example_inputs, hooks=hooks, backend=planned, **options)
        return checked.attach(function, checked.own)

    def serialize(original: Call, kind: Any, fn: Any, *args: Any, **kwargs: Any) -> Any:
        checked = getattr(fn, _CHECKED, None)
        if isinstance(fn, Uncompiled) or (checked and board.scratch):
            result = SimpleNamespace(serialized_data=token())
            saved[hash(result.serialized_data)] = lambda load: copy.copy(fn)
            return result
        result = original(kind, fn, *args, **kwargs)
        if checked:
            saved[hash(result.serialized_data)] = functools.partial(_loaded, checked)
        return result

    def save(original: Call, fn: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        return original(fn, destination(board, path), *args, **kwargs)

    def load(original: Call, kind: Any, data: bytes, *args: Any, **kwargs: Any) -> Any:
        if known := saved.get(hash(bytes(data))):
            return known(lambda: original(kind, data, *args, **kwargs))
        board.emit(made_elsewhere("a function from aot_compile"))
        return original(kind, data, *args, **kwargs)

    yield hooked(Door.AOT_COMPILE, aot_compile)
    yield hooked(Door.SAVE_FUNCTION, save)
    yield hooked(Door.SERIALIZE_FUNCTION, serialize)
    yield hooked(Door.LOAD_FUNCTION, load)


def _loaded(checked: _Checked, load: Call) -> Any:
    function = load()
    return checked.attach(function, function._artifacts.compiled_fn)


def _serializable(backend: Any, compiled: Any) -> Any:
    """Wraps the code as torch would have, had it been given the program's own backend."""
    is_aot = isinstance(getattr(backend, "compiler_fn", None), resolve("torch._dynamo.backends.common:AotAutograd"))
    is_torchs = is_aot or isinstance(backend, torch._TorchCompileInductorWrapper)
    if not (is_torchs or getattr(compiled, "serialize", None)):
        return compiled
    return resolve(f"{_TYPES}:BundledAOTAutogradSerializableCallable")(compiled)


def _unbundled() -> dict[str, bool]:
    """Returns the settings under which the lower rungs, whose code cannot be stored, are not asked to store it."""
    names = ("strict_autograd_cache", "bundled_autograd_cache", "force_autograd_cache", "bypass_autograd_cache_key")
    return {name: False for name in names if hasattr(torch._functorch.config, name)}


def _placeholder() -> Any:
    """Returns what passes for code that can be saved. It is never called, and never saved."""
    abstract = resolve(f"{_TYPES}:SerializableCallable")
    return type("Placeholder", (abstract,), dict.fromkeys(abstract.__abstractmethods__))()
