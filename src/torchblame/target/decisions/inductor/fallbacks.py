"""Taking the result of an op that runs its eager kernel for plain memory. Off: ATen copies the result first.

Generated code reads a tensor through its data pointer. That goes wrong if the tensor has no storage, is negated
lazily, or shares memory that it does not declare. The copy keeps the strides and the offset, and changes no kernel.
"""

from collections.abc import Callable
from typing import Any

from torchblame.model.decisions.kinds import Kind
from torchblame.target.decisions.inductor.lowerings import node_key
from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.origins import op_name
from torchblame.target.patching import Patch, resolve, wrapped


def hook(board: Switchboard) -> Patch:
    virtual = resolve("torch._inductor.virtualized:V")
    fallback = resolve("torch._inductor.ir:FallbackKernel")
    resolve("torch._prims_common:clone_preserve_strides")

    def is_its_own(result: Any) -> bool:
        """Whether nothing may tell the result from a copy. A collective, which is a subclass, is still writing it."""
        kernel = result.inputs[0]
        return type(kernel) is fallback and not kernel.alias_names and not kernel.mutation_names

    def write(original: Callable[..., Any], result: Any, wrapper: Any) -> None:
        original(result, wrapper)
        if board.graph is None or virtual.graph.cpp_wrapper or virtual.graph.fx_wrapper:
            return
        if not is_its_own(result) or not result.has_tensor_output():
            return
        node, name = result.inputs[0].fx_node, result.get_name()
        id = board.id(Kind.FALLBACK, node_key(node))
        if not board.decide(board.about(Kind.FALLBACK, id, op_name(node), [node])):
            wrapper.writeline(f"{name} = torch._prims_common.clone_preserve_strides({name})")

    return wrapped("torch._inductor.ir:MultiOutput.codegen", write, takes=("self", "wrapper"))
