"""Settings to flip that are in no table: those that the script has changed, and those that the compiler reads."""

import ast
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from msgspec import structs

from torchblame.debug_log import swallowing
from torchblame.model.decisions.decision import Decision
from torchblame.model.decisions.plan import Watch
from torchblame.model.decisions.settings import NAMESPACES, Setting, may_flip, may_undo
from torchblame.model.environment import steering_variables
from torchblame.target.capture.settings import changed_settings
from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.patching import Patch, patches, resolve, wrapped

_NAMESPACE_OF = {module: namespace for namespace, module in NAMESPACES.items()}


@patches
def hook(board: Switchboard) -> Iterator[Patch]:
    def compile_frame(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except Exception:  # There may have been no graph for which to offer them.
            for decision in undoing({}).values():
                if decision.id not in board.plan.off:
                    board.meet(decision)
            raise

    def read(original: Callable[..., Any], module: Any, name: str) -> Any:
        value = original(module, name)
        if isinstance(value, bool) and module.__name__ in _NAMESPACE_OF and _is_used(sys._getframe(2)):
            flip = Setting(f"{_NAMESPACE_OF[module.__name__]}.{name}", not value)
            if not board.has_met(flip.id) and value is module._config[name].default and may_flip(flip):
                board.meet(flip.decision())
        return value

    if not board.plan.is_undisturbed:
        yield wrapped("torch._dynamo.convert_frame:_compile", compile_frame)
    if Watch.SETTINGS in board.plan.watch:
        yield wrapped("torch.utils._config_module:ConfigModule.__getattr__", read, takes=("self", "name"))


def _is_used(reader: Any) -> bool:
    """Whether the frame reads a setting to act on it. torch and torchblame also read all of them, to copy them."""
    if reader.f_code.co_name == "__getattr__":  # A group of settings, such as `cpp`.
        reader = reader.f_back
    module = reader.f_globals.get("__name__", "")
    return bool(module.startswith("torch.")) and module != "torch.utils._config_module"


def undoing(options: Mapping[str, Any]) -> dict[str, Decision]:
    """Returns, by id, the flips that undo what the script, its `options=` or its environment have changed."""
    inductor = NAMESPACES["inductor"]
    values = {(module, name): value for module, name, value in changed_settings()}
    values |= {(inductor, name): value for name, value in options.items() if name in resolve(inductor)._config}
    defaults = {key: resolve(key[0])._config[key[1]].default for key in values}
    for module, name, default in _from_the_environment(tuple(steering_variables())):
        values.setdefault((module, name), getattr(resolve(module), name))
        defaults[module, name] = default
    flips = (
        Setting(f"{_NAMESPACE_OF[module]}.{name}", default)
        for (module, name), default in defaults.items()
        if all(isinstance(each, (bool, int, float, str, type(None))) for each in (default, values[module, name]))
        if values[module, name] != default
    )
    return {flip.id: structs.replace(flip.decision(), is_foreign=True) for flip in flips if may_undo(flip)}


@functools.cache
def _from_the_environment(variables: tuple[str, ...]) -> list[tuple[str, str, Any]]:
    """Returns the settings whose defaults torch has computed from these variables, and what they would be without.

    torch keeps no record of that, so each such expression in its source is evaluated again.
    """
    found = []
    others = {name: value for name, value in os.environ.items() if name not in variables}
    without = {"os": SimpleNamespace(environ=others, getenv=others.get)}
    for path in NAMESPACES.values() if variables else ():
        module = resolve(path)
        with swallowing("reading the source of torch's settings"):
            for name, value in _assignments(ast.parse(inspect.getsource(module)).body):
                named = {node.value for node in ast.walk(value) if isinstance(node, ast.Constant)}
                if name in module._config and not named.isdisjoint(variables):
                    with swallowing("working out a setting's default"):
                        default = eval(ast.unparse(value), vars(module) | without)
                        found.append((path, name, getattr(default, "default", default)))
    return found


def _assignments(body: list[ast.stmt], prefix: str = "") -> Iterator[tuple[str, ast.expr]]:
    for node in body:
        if isinstance(node, ast.ClassDef):
            yield from _assignments(node.body, f"{prefix}{node.name}.")
        elif isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value:
            yield prefix + ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target), node.value
