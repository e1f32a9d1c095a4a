"""SIMD code for one C++ loop nest. Off: the loop is scalar."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torchblame.model.decisions.kinds import Kind
from torchblame.target.decisions.inductor.lowerings import leaf_key, nodes_behind
from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.origins import op_name
from torchblame.target.patching import resolve, wrapped


@contextmanager
def hook(board: Switchboard) -> Iterator[None]:
    scalar = resolve("torch._inductor.cpu_vec_isa:invalid_vec_isa")

    def generate(original: Callable[..., Any], kernel: Any, leaves: list[Any]) -> Any:
        if board.graph is not None and kernel.picked_vec_isa:
            ordered = sorted(leaves, key=lambda leaf: not leaf.is_reduction())
            behind = [nodes_behind(leaf) for leaf in ordered]
            nodes = [*(node for each in behind for node in each[:1]), *(node for each in behind for node in each[1:])]
            # Fusion decides which leaves share a loop, so the loop answers to the name of any of them.
            id, *others = (board.id(Kind.VECTORIZATION, leaf_key(leaf)) for leaf in ordered)
            name = f"vectorization of the loop for {op_name(nodes[0]) if nodes else ordered[0].get_name()}"
            if not board.decide(board.about(Kind.VECTORIZATION, id, name, nodes), *others):
                kernel.picked_vec_isa = scalar
        return original(kernel, leaves)

    with wrapped("torch._inductor.codegen.cpp:CppKernelProxy.codegen_nodes", generate, takes=("self", "nodes")):
        yield
