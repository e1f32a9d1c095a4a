"""A kernel writing its result over an input that is no longer needed. Off: the result gets its own buffer."""

from collections.abc import Callable
from typing import Any

from torchblame.model.decisions.kinds import Kind
from torchblame.target.decisions.inductor.lowerings import leaf_key, nodes_behind
from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.origins import op_name
from torchblame.target.patching import Patch, resolve, wrapped


def hook(board: Switchboard) -> Patch:
    virtual = resolve("torch._inductor.virtualized:V")

    def reused() -> int:
        return len(getattr(virtual.kernel, "inplace_update_buffers", ()))

    def decide(original: Callable[..., Any], leaf: Any) -> None:
        if board.graph is None or leaf.node is None:
            original(leaf)
            return
        id = board.id(Kind.INPLACE, leaf_key(leaf))
        if board.allows(Kind.INPLACE, [id]):
            before = reused()
            original(leaf)
            if reused() > before:
                nodes = nodes_behind(leaf)
                name = f"in-place buffer reuse for {op_name(nodes[0]) if nodes else leaf.get_name()}"
                board.meet(board.about(Kind.INPLACE, id, name, nodes))

    return wrapped("torch._inductor.scheduler:BaseSchedulerNode.decide_inplace_update", decide, takes=("self",))
