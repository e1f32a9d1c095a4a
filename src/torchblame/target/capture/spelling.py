"""Python text for the functions and the constants in a graph."""

import builtins
import math
import operator
import sys
from collections.abc import Mapping
from functools import reduce
from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef

from torchblame.target.higher_order import launches

_HOMES = {
    "torch": torch,
    "F": torch.nn.functional,
    "torch.linalg": torch.linalg,
    "torch.special": torch.special,
    "torch.fft": torch.fft,
    "torch.Tensor": torch.Tensor,
    "math": math,
    "operator": operator,
    "": builtins,
}
_OWN_NAMESPACES = ("aten", "prims", "prim", "higher_order")


class UnspellableError(Exception):
    """Something cannot be written as Python source. The message says what it is."""


class Speller:
    """Writes values as Python source, and collects the imports and names that the source needs."""

    def __init__(self) -> None:
        self.imports: set[str] = set()
        self.from_script: set[str] = set()
        """Names that the user's main script defines."""

    def value(self, value: Any, names: Mapping[Any, str] | None = None) -> str:
        def spell(item: Any) -> str:
            return self.value(item, names)

        if isinstance(value, torch.fx.Node):
            return (names or {})[value]
        if type(value) is float and not math.isfinite(value):
            return f'float("{value}")'
        if value is None or type(value) in (bool, int, float, complex, str, bytes):
            return repr(value)
        if isinstance(value, (torch.dtype, torch.memory_format, torch.layout)):
            return str(value)
        if isinstance(value, torch.device):
            return f'torch.device("{value}")'
        if isinstance(value, tuple):
            return f"({', '.join(map(spell, value))}{',' if len(value) == 1 else ''})"
        if isinstance(value, list):
            return f"[{', '.join(map(spell, value))}]"
        if isinstance(value, dict):
            return "{" + ", ".join(f"{spell(key)}: {spell(item)}" for key, item in value.items()) + "}"
        if isinstance(value, slice):
            return f"slice({spell(value.start)}, {spell(value.stop)}, {spell(value.step)})"
        if launches.is_kernel(value):
            text, named = self.kernel(value)
            return text + ".fn" * (len(launches.layers_of(named)) - len(launches.layers_of(value)))
        if type(value).__module__ == "triton.language.core" and type(value).__name__ in ("dtype", "constexpr"):
            self.imports.add("triton")
            return repr(value) if type(value).__name__ == "dtype" else spell(value.value)
        return "..." if value is ... else self.function(value)

    def index(self, index: Any, names: Mapping[Any, str]) -> str:
        """Returns the source of an index, as it stands between square brackets."""
        if isinstance(index, tuple) and index:
            parts = [self.value(part, names) if isinstance(part, tuple) else self.index(part, names) for part in index]
            return f"{parts[0]}," if len(parts) == 1 else ", ".join(parts)
        if not isinstance(index, slice):
            return self.value(index, names)
        parts = ["" if part is None else self.value(part, names) for part in (index.start, index.stop, index.step)]
        return ":".join(parts if parts[2] else parts[:2])

    def function(self, target: Any) -> str:
        if isinstance(target, CustomOpDef):
            target = target._opoverload
        if isinstance(target, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
            self._import_op(str(target).partition(".")[0])
            return f"torch.ops.{target}"
        if isinstance(target, torch._ops.HigherOrderOperator):
            raise UnspellableError(f"the higher-order op {target.name()}")
        name = getattr(target, "__name__", "")
        for prefix, home in _HOMES.items():
            for short in dict.fromkeys([name, name.removeprefix(prefix.rpartition(".")[2] + "_")]):
                if short and getattr(home, short, None) is target:
                    return f"{prefix}.{short}".lstrip(".")
        return self._by_module(target)

    def kernel(self, kernel: Any) -> tuple[str, Any]:
        """Returns a name for the Triton function in this kernel, and what that names: it, or something around it."""
        function = launches.layers_of(kernel)[-1]
        module = function.fn.__module__
        defined = getattr(sys.modules.get(module), "__dict__", {})
        found = {n: x for n, x in defined.items() if launches.is_kernel(x) and launches.layers_of(x)[-1] is function}
        if not found:
            raise UnspellableError(f"the Triton kernel {function.fn.__qualname__}, which has no name in its module")
        name = next((name for name in found if found[name] is kernel), next(iter(found)))
        if module == "__main__":
            self.from_script.add(name)
            return name, found[name]
        self.imports.add(module)
        return f"{module}.{name}", found[name]

    def _by_module(self, target: Any) -> str:
        module = getattr(target, "__module__", None) or ""
        for path in (getattr(target, "__qualname__", ""), getattr(target, "__name__", "")):
            found = reduce(lambda holder, name: getattr(holder, name, None), path.split("."), sys.modules.get(module))
            if found is not None and found == target:
                if module == "__main__":
                    self.from_script.add(path.partition(".")[0])
                    return str(path)
                if module != "torch" and not module.startswith("torch._C"):
                    self.imports.add(module)
                return f"{module}.{path}"
        for name, value in vars(sys.modules["__main__"]).items():
            if value is target and callable(target):
                self.from_script.add(name)
                return name
        raise UnspellableError(f"{getattr(target, '__qualname__', None) or f'a {type(target).__name__}'}")

    def _import_op(self, namespace: str) -> None:
        """Adds the import that defines the ops of a namespace. Most libraries name theirs after themselves."""
        if namespace in _OWN_NAMESPACES:
            return
        defined = torch._library.custom_ops.OPDEFS.items()
        modules = {op._init_fn.__module__ for name, op in defined if name.startswith(f"{namespace}::")}
        self.imports |= (modules or {namespace} & sys.modules.keys()) - {"__main__"}
