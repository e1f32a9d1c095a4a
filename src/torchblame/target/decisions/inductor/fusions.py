"""One merge of two scheduler nodes. Off: they run as separate loops.

A fusion is named by a pair of leaves, one from each side. Any merge that would bring that pair together counts
as the same fusion, so that it cannot come about in another order.
"""

from collections.abc import Callable, Iterator
from typing import Any

from torchblame.model.decisions.decision import Decision
from torchblame.model.decisions.kinds import Kind
from torchblame.target.decisions.inductor.lowerings import leaf_key, nodes_behind
from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.origins import op_name
from torchblame.target.patching import Patch, patches, resolve, wrapped

_SCHEDULER = "torch._inductor.scheduler:Scheduler"


@patches
def hook(board: Switchboard) -> Iterator[Patch]:
    virtual = resolve("torch._inductor.virtualized:V")
    outer_loop = resolve("torch._inductor.codegen.cpp:OuterLoopFusedSchedulerNode")

    def pair_id(first: str, second: str) -> str:
        return board.id(Kind.FUSION, "+".join(sorted((first, second))))

    def can_fuse(original: Callable[..., Any], scheduler: Any, one: Any, other: Any, *args: Any, **kwargs: Any) -> Any:
        if board.graph is not None and board.touches(Kind.FUSION):
            left, right = ([leaf_key(leaf) for leaf in _leaves(side)] for side in (one, other))
            if not board.allows(Kind.FUSION, (pair_id(a, b) for a in left for b in right)):
                return False
        return original(scheduler, one, other, *args, **kwargs)

    def fuse(original: Callable[..., Any], scheduler: Any, one: Any, other: Any, *args: Any, **kwargs: Any) -> Any:
        if board.graph is None or not _leaves(one) or not _leaves(other):
            return original(scheduler, one, other, *args, **kwargs)
        pair = _closest(_leaves(one), _leaves(other))
        id = pair_id(*map(leaf_key, pair))
        how = "epilogue fusion" if one.is_template() else "prologue fusion" if other.is_template() else "fusion"
        board.meet(_decision(board, id, how, pair))
        fused = original(scheduler, one, other, *args, **kwargs)
        if isinstance(fused, outer_loop):
            board.meet(_decision(board, id, "outer-loop fusion", pair))
        return fused

    def group_foreach(original: Callable[..., Any], scheduler: Any) -> None:
        if board.graph and (names := [name for group in virtual.graph.lists.values() for name in group]):
            leaves = [scheduler.name_to_node[name] for name in names if name in scheduler.name_to_node]
            nodes = [node for leaf in leaves for node in nodes_behind(leaf)[:1]]
            if not board.decide(board.about(Kind.FUSION, board.id(Kind.FUSION, "foreach"), "foreach fusion", nodes)):
                return
        original(scheduler)

    yield wrapped(f"{_SCHEDULER}.can_fuse", can_fuse, takes=("self", "node1", "node2"))
    yield wrapped(f"{_SCHEDULER}.fuse_two_nodes", fuse, takes=("self", "node1", "node2"))
    yield wrapped(f"{_SCHEDULER}.create_foreach_nodes", group_foreach, takes=("self",))


def _leaves(side: Any) -> list[Any]:
    return [leaf for leaf in side.get_nodes() if leaf.node is not None]


def _closest(producers: list[Any], consumers: list[Any]) -> tuple[Any, Any]:
    """Returns a leaf and one that reads it if there is such a pair, or else the two that are nearest in order."""
    for consumer in consumers:
        read = {dependency.name for dependency in consumer.read_writes.reads}
        for producer in reversed(producers):
            if not read.isdisjoint(producer.get_buffer_names()):
                return producer, consumer
    return producers[-1], consumers[0]


def _decision(board: Switchboard, id: str, how: str, pair: tuple[Any, Any]) -> Decision:
    first, second = map(nodes_behind, pair)
    main = [*first[:1], *second[:1]]
    name = f"{how} of {' and '.join(map(op_name, main))}"
    return board.about(Kind.FUSION, id, name, [*main, *first[1:], *second[1:]])
