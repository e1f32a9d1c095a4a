"""Taking the result of an op that runs its eager kernel for plain memory. Off: ATen copies the result first.

Generated code reads a tensor through its data pointer. That goes wrong if the tensor has no storage, is negated
lazily, or shares memory that it does not declare. The copy keeps the strides and the offset, and changes no kernel.
"""

from collections.abc import Callable, Iterator
from typing import Any

from torchblame.model.decisions.kinds import Kind
from torchblame.target.decisions.inductor.lowerings import node_key
from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.origins import op_name
from torchblame.target.patching import Patch, patches, resolve, wrapped


@patches
def hook(board: Switchboard) -> Iterator[Patch]:
    virtual = resolve("torch._inductor.virtualized:V")
    fallback = resolve("torch._inductor.ir:FallbackKernel")
    resolve("torch._prims_common:clone_preserve_strides")

    def write(original: Callable[..., Any], result: Any, wrapper: Any) -> None:
        original(result, wrapper)
        if board.graph is None or virtual.graph.cpp_wrapper or virtual.graph.fx_wrapper:
            return
        kernel = result if isinstance(result, fallback) else result.inputs[0]
        # A copy would part a view from its base, or be made while a collective, which is a subclass, still writes.
        if type(kernel) is not fallback or kernel.alias_names or kernel.mutation_outputs or kernel.get_mutation_names():
            return
        node, name = kernel.fx_node, result.get_name()
        id = board.id(Kind.FALLBACK, node_key(node))
        if result.has_tensor_output() and not board.decide(board.about(Kind.FALLBACK, id, op_name(node), [node])):
            wrapper.writeline(f"{name} = torch._prims_common.clone_preserve_strides({name})")

    # In newer versions of torch, a kernel that returns one tensor is that result itself.
    for holder in ("MultiOutput", "FallbackKernel"):
        yield wrapped(f"torch._inductor.ir:{holder}.codegen", write, takes=("self", "wrapper"))
