"""Which code a rehearsal may run. Whatever is not named here stops it."""

import collections
import contextvars
import random
import re
import sys
import threading
import types
from typing import Any

import torch

from torchblame.model.source import Owner, owner

SHARED_MODULES = frozenset(
    {
        *("abc", "bisect", "cmath", "collections", "contextlib", "contextvars", "copy", "dataclasses", "enum"),
        *("fractions", "functools", "heapq", "inspect", "itertools", "math", "numbers", "operator", "re", "statistics"),
        *("string", "struct", "types", "typing", "weakref", "torch"),
    }
)
"""A rehearsal gets these modules as they are: they hold no state of the program's."""
_PYTHON_CODE = SHARED_MODULES | {
    *("_collections_abc", "_weakrefset", "argparse", "copyreg", "logging", "os", "random", "warnings")
}
_NATIVE_MODULES = SHARED_MODULES - {"torch"} | {
    *("_abc", "_bisect", "_collections", "_contextvars", "_functools", "_heapq", "_operator", "_random", "_sre"),
    *("_struct", "_typing", "_weakref", "builtins"),
}
_OUTWARD_BUILTINS = {"__import__", "breakpoint", "compile", "eval", "exec", "globals", "input", "open", "print"}
_READING = {
    *("sys._getframe", "sys.exc_info", "sys.getrecursionlimit", "sys.intern"),
    *("_thread.get_ident", "_warnings._filters_mutated"),
}
_VALUES: tuple[type, ...] = (
    *(str, bytes, int, float, complex, tuple, list, dict, set, frozenset, slice, range, property, BaseException),
    *(collections.deque, contextvars.ContextVar, re.Pattern, re.Match, types.GeneratorType, types.MappingProxyType),
    *(type({}.keys()), torch.dtype, torch.device),
)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_RAW_MEMORY = {"numpy", "untyped_storage", "data_ptr", "record_stream", "apply_", "map_", "map2_"}
_TORCH_OPS = re.compile(r"torch\._C\._(nn|fft|linalg|special|sparse|nested|functorch)$|torch\._ops\.")
_TORCH_STATE = re.compile(
    r"(.*_)?(is|get|has|len|are|any|current|top)[_A-Z]|.*_local_(in|ex)clude_set$"
    r"|_?(set_(grad|autocast|multithreading|fwd_grad|eval_frame)|autocast_|clear_autocast_cache|log_api_usage_once)"
    r"|_?(parse_to|infer_size|profiler_enabled|(push|pop)_saved_tensors_default_hooks|will_engine_execute_node)$"
    r"|_make_saved_tensor$|unpack$|set_autograd_compiler$"
    r"|_(increment_version|dispatch_keys|group_tensors_by_device_and_dtype|(enter|exit)_dual_level)$"
    r"|(has|highestPriorityTypeId|remove|raw_repr|from_raw_repr)$"
    r"|_(push_on|pop)_torch_function_stack$"
    r"|_(saved_tensors_hooks_(dis|en)able|stash_obj_in_tls|remove_obj_from_tls)$|__(init|enter|exit)__$"
)
"""Functions that read torch's state, or that set what belongs to this thread. Each comes with what undoes it."""
_OF_TORCHS_OBJECTS = {"__enter__", "__exit__", "get_state", "set_state", "register_hook", "register_prehook", "name"}
_NEVER_ENTERED = ("torch._inductor", "torch._dynamo.convert_frame", "torch.library", "torch.serialization")
_REGISTRIES = ("torch.nn.modules.module", "torch.optim.optimizer", "torch.utils._pytree", "torch._decomp")


def whose(module: str | None) -> Owner:
    """Returns the owner of the module with this name."""
    name = module or ""
    if name.partition(".")[0] in ("torch", "functorch"):
        return Owner.TORCH
    if name.partition(".")[0] in sys.stdlib_module_names or name.startswith("namedtuple_"):
        return Owner.PYTHON
    file = vars(sys.modules[name]).get("__file__") if isinstance(sys.modules.get(name), types.ModuleType) else None
    return owner(file) if isinstance(file, str) else Owner.USER


def whose_code(code: types.CodeType, namespace: dict[str, Any]) -> Owner:
    """Returns the owner of a function. What `dataclass` or `namedtuple` wrote has no file, and goes by its module."""
    return whose(namespace.get("__name__")) if code.co_filename == "<string>" else owner(code.co_filename)


def is_trusted(whom: Owner) -> bool:
    """Whether code of this owner may use its own globals, which hold nothing of the program's."""
    return whom in (Owner.TORCH, Owner.PYTHON, Owner.TORCHBLAME)


def may_enter(code: types.CodeType, module: str, whom: Owner) -> bool:
    """Whether a function of Python's library or of torch may run."""
    if module == "weakref" and "func" in code.co_varnames:  # `finalize` would run it later.
        return False
    if whom is Owner.PYTHON:
        is_listed = module.partition(".")[0] in _PYTHON_CODE or module.startswith("namedtuple_")
        return is_listed or code.co_name == "_handle_fromlist"
    if module == "torch._dynamo.eval_frame":
        return code.co_name not in ("compile_wrapper", "optimize", "_optimize", "set_stance")
    if module == "torch.distributed.distributed_c10d":  # The rest changes its tables before any native call.
        return code.co_name.lstrip("_").startswith(("is_", "get_")) or code.co_name in ("WORLD", "default_pg")
    if module == "torch.utils._config_module":
        return code.co_name not in ("__setattr__", "__delattr__", "patch")
    if code.co_name == "get_cached_parametrization":  # It would keep the rehearsal's weight for the program's module.
        return False
    if module == "torch":
        return code.co_name != "compile" and not code.co_name.startswith("set_")
    is_global_registry = module in _REGISTRIES and "register" in code.co_name and code.co_varnames[:1] != ("self",)
    return not (is_global_registry or module.startswith(_NEVER_ENTERED))


def is_harmless_class(kind: type) -> bool:
    """Whether making an instance of this native class does nothing else."""
    module = kind.__module__.partition(".")[0]
    return module in _NATIVE_MODULES or module in ("torch", "numpy")


def is_harmless(function: Any) -> bool:
    """Whether a native function can change nothing but its arguments. Tensor ops are vetted by the dispatcher."""
    name, holder, module = function.__name__, function.__self__, function.__module__ or ""
    kind = type(holder)
    if issubclass(kind, torch.Tensor):
        return name not in _RAW_MEMORY
    if module == "builtins" and issubclass(kind, types.ModuleType):
        return name not in _OUTWARD_BUILTINS
    if module in _NATIVE_MODULES or f"{module}.{name}" in _READING or issubclass(kind, _VALUES):
        return True
    if issubclass(kind, random.Random):
        return holder is not vars(random)["_inst"]
    if issubclass(kind, _LOCKS):  # `with` takes a lock unseen, so it must be able to give it back.
        return name in ("__exit__", "release")
    if issubclass(kind, type):
        return is_harmless_class(holder) or not is_native(holder)
    if issubclass(kind, torch.autograd.function.BackwardCFunction):
        return True
    if not module and (kind.__module__ in ("torch", "torch._C") or hasattr(kind, "next_functions")):
        return name in _OF_TORCHS_OBJECTS
    if module == "torch" and getattr(torch._C._VariableFunctions, name, None) is function:
        return bool(name != "from_file")
    if "distributed" in module:
        return False
    if module.partition(".")[0] == "torch" or (holder is None and not module and hasattr(torch._C, name)):
        return bool(_TORCH_OPS.match(module) or _TORCH_STATE.match(name))
    return name in vars(object)


def is_cleaning_up(function: Any) -> bool:
    """Whether torch may call this while it leaves a block. A stop there would leave its state half changed."""
    return function.__module__ in ("torch._C", "torch._C._autograd")


def is_native(kind: type) -> bool:
    """Whether the class is written in C."""
    slots = (types.WrapperDescriptorType, types.MethodDescriptorType)
    has_own = any(type(each) in slots and each.__objclass__ is kind for each in vars(kind).values())
    return has_own or not kind.__flags__ & (1 << 9)  # Py_TPFLAGS_HEAPTYPE
