"""The launch of a user's Triton kernel, which a graph holds as a higher-order op."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from torchblame.model.source import Source, pick_sources
from torchblame.target.higher_order.bodies import bodies_of, def_line
from torchblame.target.patching import resolve

WRAPPING = "torch._higher_order_ops.triton_kernel_wrap"
WRITTEN = f"{WRAPPING}:get_mutated_tensors"
LAUNCH = "triton_kernel_wrapper_mutation"
LAUNCHES = (LAUNCH, "triton_kernel_wrapper_functional")


def is_launch(node: Any) -> bool:
    op = getattr(node.target, "__wrapped__", node.target)
    return isinstance(op, torch._ops.HigherOrderOperator) and op.name() in LAUNCHES


def launches_in(node: Any) -> bool:
    """Whether the node launches a kernel, itself or in one of its bodies."""
    return is_launch(node) or any(is_launch(inner) for body in bodies_of(node) for inner in body.gm.graph.nodes)


def kernel_of(node: Any) -> Any:
    """Returns the kernel that the node launches, or an autotuner around it that torch may have made itself."""
    return resolve(f"{WRAPPING}:kernel_side_table").get_kernel(node.kwargs["kernel_idx"])


def arguments_of(node: Any) -> dict[str, Any]:
    """Returns the arguments of the kernel by name. The node itself holds only some."""
    constants = resolve(f"{WRAPPING}:kernel_side_table").get_constant_args(node.kwargs["constant_args_idx"])
    return {**node.kwargs["kwargs"], **constants}


def is_kernel(value: object) -> bool:
    return "triton" in sys.modules and issubclass(type(value), resolve("triton.runtime.jit:KernelInterface"))


def layers_of(kernel: Any) -> list[Any]:
    """Returns the kernel's autotuner and heuristics, outermost first, and last what `triton.jit` made."""
    return [kernel, *layers_of(kernel.fn)] if is_kernel(kernel.fn) else [kernel]


def name_of(kernel: Any) -> str:
    return str(layers_of(kernel)[-1].fn.__name__)


def definition_of(kernel: Any) -> tuple[Source, ...]:
    code = layers_of(kernel)[-1].fn.__code__
    return pick_sources([(code.co_filename, def_line(code))])


def in_traced_dtypes(node: Any) -> Callable[..., None]:
    """Returns a stand-in for the node's op, which gives the kernel the dtypes that it was traced with.

    A kernel may cast its pointers or take a dtype as a constant, so it is never given the tensors of a float64 run.
    """
    op = node.target
    examples = {name: getattr(each, "meta", {}).get("example_value") for name, each in node.kwargs["kwargs"].items()}
    dtypes = {name: each.dtype for name, each in examples.items() if isinstance(each, torch.Tensor)}

    def launch(*, kwargs: Mapping[str, Any], **rest: Any) -> None:
        wide = {name: kwargs[name] for name, dtype in dtypes.items() if kwargs[name].dtype is not dtype}
        if not wide:
            op(kwargs=kwargs, **rest)
            return
        with _disable_current_modes(), torch.no_grad():
            blocks: dict[int, tuple[Any, Any]] = {}
            narrow = {}
            for name, tensor in wide.items():
                if (key := tensor.untyped_storage()._cdata) not in blocks:
                    whole = tensor.new_empty(0).set_(tensor.untyped_storage())
                    blocks[key] = whole, whole.to(dtypes[name])
                narrow[name] = blocks[key][1].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
            op(kwargs={**kwargs, **narrow}, **rest)
            for whole, after in blocks.values():
                written = after.to(whole.dtype)
                is_same = written == whole.to(after.dtype).to(whole.dtype)
                whole.copy_(torch.where(is_same, whole, written))

    return launch
