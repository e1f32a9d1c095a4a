"""SIMD code for one C++ loop nest. Off: the loop is scalar."""

from collections.abc import Callable
from typing import Any

from torchblame.model.decisions.kinds import Kind
from torchblame.target.decisions.inductor.lowerings import leaf_key, nodes_behind
from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.origins import heads_first, op_name
from torchblame.target.patching import Patch, resolve, wrapped


def hook(board: Switchboard) -> Patch:
    scalar = resolve("torch._inductor.cpu_vec_isa:invalid_vec_isa")

    def generate(original: Callable[..., Any], kernel: Any, leaves: list[Any]) -> Any:
        if board.graph is not None and kernel.picked_vec_isa:
            ordered = sorted(leaves, key=lambda leaf: not leaf.is_reduction())
            nodes = heads_first([nodes_behind(leaf) for leaf in ordered])
            # Fusion decides which leaves share a loop, so the loop answers to the name of any of them.
            id, *others = (board.id(Kind.VECTORIZATION, leaf_key(leaf)) for leaf in ordered)
            name = f"vectorization of the loop for {op_name(nodes[0]) if nodes else ordered[0].get_name()}"
            if not board.decide(board.about(Kind.VECTORIZATION, id, name, nodes), *others):
                kernel.picked_vec_isa = scalar
        return original(kernel, leaves)

    return wrapped("torch._inductor.codegen.cpp:CppKernelProxy.codegen_nodes", generate, takes=("self", "nodes"))
