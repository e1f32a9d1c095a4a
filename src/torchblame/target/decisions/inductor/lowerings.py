"""The lowering of one node to Inductor's loops. Off: the node calls its ATen kernel.

That kernel gets its inputs in eager's layout, unless the op's `layout_id` is off too.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from torchblame.model.decisions.decision import layout_id
from torchblame.model.decisions.kinds import Kind
from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.patching import Patch, patches, resolve, wrapped

_KEY = "torchblame_key"


@patches
def hook(board: Switchboard) -> Iterator[Patch]:
    lowering = resolve("torch._inductor.lowering")

    def is_lowered(target: Any) -> bool:
        if not isinstance(target, torch._ops.OpOverload):
            return False
        own = target in lowering.lowerings and not getattr(lowering.lowerings[target], "_is_fallback_handler", False)
        return own or target in getattr(lowering, "user_lowerings", ())

    def keeps_eager_layout(node: Any) -> bool:
        return not board.is_named_off(id := layout_id(str(node.target))) or board.allows(Kind.LOWERING, [id])

    def run(original: Callable[..., Any], lowerer: Any, *args: Any) -> Any:
        if board.graph is not None:
            for node, key in board.graph.node_keys(lowerer.module.graph.nodes).items():
                node.meta[_KEY] = f"{lowerer.name}/{key}" if lowerer.name else key
        return original(lowerer, *args)

    def run_node(original: Callable[..., Any], lowerer: Any, node: Any) -> Any:
        if board.graph is not None and _KEY in node.meta and is_lowered(node.target):
            id = board.id(Kind.LOWERING, node_key(node))
            if not board.decide(board.about(Kind.LOWERING, id, board.graph.label(node), [node])):
                node.meta["should_fallback"] = True
        if _has_channels_last_around(lowerer, node) and not keeps_eager_layout(node):
            return _with_channels_last(original, lowerer, node)
        return original(lowerer, node)

    yield wrapped("torch._inductor.graph:GraphLowering.run", run, takes=("self",))
    yield wrapped("torch._inductor.graph:GraphLowering.run_node", run_node, takes=("self", "n"))


def _has_channels_last_around(lowerer: Any, node: Any) -> bool:
    return node.op == "call_function" and node in lowerer.nodes_prefer_channels_last


def _with_channels_last(run_node: Callable[..., Any], lowerer: Any, node: Any) -> Any:
    """Gives the node its images in the layout that Inductor has chosen for the convolutions, which spares a copy."""
    ir = resolve("torch._inductor.ir")
    values = {each: lowerer.env[each] for each in node.all_input_nodes}
    images = {each: x for each, x in values.items() if isinstance(x, ir.TensorBox) and len(x.get_size()) == 4}
    with lowerer.set_current_node(node), ir.IRNode.current_origins(resolve("torch._inductor.graph:OrderedSet")([node])):
        lowerer.env.update({each: ir.ExternKernel.require_channels_last(x) for each, x in images.items()})
    try:
        return run_node(lowerer, node)
    finally:
        lowerer.env.update(images)


def node_key(node: Any) -> str:
    """Returns the stable name of a node in the graph that is being lowered."""
    return str(node.meta.get(_KEY, node.name))


def nodes_behind(leaf: Any) -> list[Any]:
    """Returns the FX nodes that a scheduler leaf computes: the one it stands for, then those inlined into it."""
    return nodes_of(leaf.node)


def nodes_of(operation: Any) -> list[Any]:
    """Returns the same for an operation or a buffer of Inductor's IR."""
    inlined = sorted((node for node in operation.origins if node.op.startswith("call")), reverse=True)
    main = operation.get_origin_node() if hasattr(operation, "get_origin_node") else None
    return list(dict.fromkeys([main, *inlined] if main is not None else inlined))


def leaf_key(leaf: Any) -> str:
    return next(map(node_key, nodes_behind(leaf)), leaf.get_name())


def computed_by(leaf: Any, *, is_loop: bool) -> list[Any]:
    """Returns the FX nodes that a leaf computes. Its origins also hold many whose results it only reads."""
    behind = nodes_behind(leaf)
    buffers = (leaf.scheduler.name_to_buf.get(read.name) for read in leaf.read_writes.reads)
    # A loop may compute again what another has stored. A call of an extern kernel never does.
    stored = {
        node
        for buffer in buffers
        if buffer and buffer.defining_op and buffer.defining_op is not leaf
        for node in nodes_behind(buffer.defining_op)[: 1 if is_loop else None]
    }
    reached = set(behind[:1])
    for node in behind[1:]:  # Each comes after its users.
        users = [user for user in behind if user in node.users]
        if node not in stored and (not users or not reached.isdisjoint(users)):
            reached.add(node)
    return [node for node in behind if node in reached]


def leaves_in(nodes: Iterable[Any]) -> Iterator[Any]:
    """Yields the leaves of scheduler nodes, without the markers that Triton's schedule has around reductions."""
    for node in nodes:
        if members := getattr(node, "snodes", ()):
            yield from leaves_in(members)
        elif getattr(node, "node", None) is not None:
            yield node
