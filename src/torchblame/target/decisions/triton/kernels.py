"""What one Triton kernel computes, and the names of the decisions about it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torchblame.model.decisions.decision import Decision
from torchblame.model.decisions.kinds import Kind
from torchblame.target.decisions.inductor.lowerings import computed_by, leaves_in, node_key
from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.origins import heads_first
from torchblame.target.patching import Patch, wrapped


def nodes_in(schedule: Iterable[Any]) -> list[Any]:
    """Returns the FX nodes that a kernel computes, with its reductions first."""
    leaves = sorted(leaves_in(schedule), key=lambda leaf: not leaf.is_reduction())
    return list(dict.fromkeys(heads_first([computed_by(leaf, is_loop=True) for leaf in leaves])))


def about(board: Switchboard, kind: Kind, nodes: Sequence[Any], form: str, name: str) -> tuple[Decision, list[str]]:
    """Returns the decision, and its other ids. Other decisions regroup the nodes, so it answers to each of them."""
    id, *others = (board.id(kind, node_key(node), form) for node in nodes)
    return board.about(kind, id, name, nodes), others


def noting_foreach_nodes() -> Patch:
    """Notes the nodes of each kernel of a split foreach node, since torch defines each as if it ran them all."""

    def generate(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        parts = original(*args, **kwargs)
        for _, kernel, nodes in (part for part in parts if part[1] is not None):
            kernel.torchblame_nodes = nodes
        return parts

    return wrapped("torch._inductor.codegen.triton:TritonScheduling.generate_combo_kernel_code", generate)


def schedule_of(kernel: Any, schedule: Any) -> Any:
    """Returns the scheduler nodes of a kernel that torch defines with this schedule."""
    return getattr(kernel, "torchblame_nodes", schedule)
