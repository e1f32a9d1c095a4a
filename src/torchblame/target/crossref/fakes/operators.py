"""What torch's registries say about an op: its schema, and who wrote its fake kernel where."""

import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._library import custom_ops, simple_registry
from torch._library.utils import has_fake_kernel
from torch._subclasses.fake_impls import op_implementations_dict

from torchblame.model.source import Source, source_at

_TORCH_NAMESPACES = frozenset(
    {
        *("aten", "prim", "prims", "rngprims", "debugprims", "inductor", "inductor_prims", "export", "streams"),
        *("c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd", "_dtensor", "fsdp", "symm_mem"),
        *("mkl", "mkldnn", "mkldnn_prepacked", "onednn", "sparse", "static_runtime", "flex_lib", "_native"),
        *("quantized", "_quantized", "quantization", "quantized_decomposed"),
        *("profiler", "debug_mode_ops", "onnx", "onnx_symbolic"),
    }
)


@dataclass(frozen=True)
class Operator:
    overload: Any
    name: str
    custom: bool
    arguments: tuple[str, ...]
    mutated: frozenset[str]
    """The arguments that the schema says are written to."""
    returns: tuple[str, ...]
    """The schema's name for each return value, often empty."""
    may_alias: bool
    """Whether the schema lets an output share memory with an input."""
    composite: bool
    """Whether the op is only a name for other ops, which are all that the compiler sees."""


def operator_of(overload: Any) -> Operator:
    schema = overload._schema
    return Operator(
        overload=overload,
        name=str(overload),
        custom=overload.namespace not in _TORCH_NAMESPACES,
        arguments=tuple(argument.name for argument in schema.arguments),
        mutated=frozenset(a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write),
        returns=tuple(value.name for value in schema.returns),
        may_alias=any(value.alias_info for value in schema.returns),
        composite=has_kernel(overload, "CompositeImplicitAutograd")
        and not any(has_kernel(overload, key) for key in ("CPU", "CUDA", "XPU", "MPS", "CompositeExplicitAutograd")),
    )


def is_higher_order(op: Any) -> bool:
    return isinstance(op, torch._ops.HigherOrderOperator)


def has_kernel(overload: Any, key: Any) -> bool:
    name = overload.name()
    # TorchScript's own ops, such as prim::device, reach a dispatch mode but are not in the dispatcher.
    return bool(torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key))


def name_of(op: object) -> str:
    """Returns the dotted name of an op given as text, as `torch.ops.…`, or as a `torch.library.custom_op`."""
    if isinstance(op, custom_ops.CustomOpDef):
        op = op._opoverload
    if not isinstance(op, (str, torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        raise TypeError(f"{op!r} is not an op: give a name such as 'aten.add', or an op from torch.ops")
    return str(op).removeprefix("torch.ops.").replace("::", ".")


def can_be_traced(operator: Operator) -> bool:
    """Whether the compiler has any way to learn the outputs of a custom op. A fake may be registered at any time."""
    return bool(has_fake_kernel(operator.overload))


def has_own_fake(operator: Operator) -> bool:
    """Whether a custom op can run on fake tensors without its real kernel being called a second time."""
    overload = operator.overload
    if definition := custom_ops._maybe_get_opdef(overload.name()):
        return definition._abstract_fn is not None
    return _registered_fake(overload) is not None or has_kernel(overload, "Meta")


def fake_kernel_source(operator: Operator) -> Source | None:
    overload = operator.overload
    if definition := custom_ops._maybe_get_opdef(overload.name()):
        return _function_source(definition._abstract_fn)
    if registered := _registered_fake(overload):
        return _parse_place(registered.source)
    # In the order in which a fake tensor looks for them.
    in_python = (
        op_implementations_dict.get(overload)
        or overload.py_kernels.get(torch._C.DispatchKey.Meta)
        or decomposition_table.get(overload)
    )
    if in_python:
        return _function_source(in_python)
    meta = re.search(r"^Meta: registered at (\S.*?:\d+)", torch._C._dispatch_dump(overload.name()), re.MULTILINE)
    return _parse_place(meta[1]) if meta else None


def definition_source(operator: Operator) -> Source | None:
    if not operator.custom:
        return None
    if definition := custom_ops._maybe_get_opdef(operator.overload.name()):
        return _function_source(definition._init_fn)
    return _parse_place(operator.overload._handle.debug().removeprefix("registered at "))


def _registered_fake(overload: Any) -> Any:
    return simple_registry.singleton.find(overload.name()).fake_impl.kernel


def _function_source(function: Any) -> Source | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return source_at(code.co_filename, code.co_firstlineno) if code else None


def _parse_place(text: str) -> Source | None:
    file, _, line = text.rpartition(":")
    return source_at(file, int(line)) if line.isdigit() and int(line) else None


def overloads(target: Any) -> Iterator[Any]:
    if isinstance(target, custom_ops.CustomOpDef):
        yield target._opoverload
    elif isinstance(target, torch._ops.OpOverload):
        yield target
    elif isinstance(target, torch._ops.OpOverloadPacket):
        yield from (getattr(target, name) for name in target.overloads())
