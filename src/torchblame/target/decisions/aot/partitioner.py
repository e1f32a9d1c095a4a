"""The split of a joint graph into forward and backward.

Off, for the partitioner: nothing is recomputed in the backward. Off, for CSE: equal nodes stay apart.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torchblame.model.decisions.kinds import Kind
from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.patching import Patch, patches, resolve, wrapped

_PARTITIONERS = "torch._functorch.partitioners"
_MIN_CUT = "min_cut_rematerialization_partition"


@patches
def hook(board: Switchboard) -> Iterator[Patch]:
    min_cut, save_all = resolve(f"{_PARTITIONERS}:{_MIN_CUT}"), resolve(f"{_PARTITIONERS}:default_partition")

    def partition(original: Callable[..., Any], joint: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if board.graph is None:
            return original(joint, inputs, *args, **kwargs)
        with board.within(board.graph, "joint"):
            about = functools.partial(board.about, Kind.PARTITIONER, board.id(Kind.PARTITIONER), _MIN_CUT)
            if not board.decide(about()):
                kwargs.pop("compiler", None)
                return save_all(joint, inputs, **kwargs)
            forward, backward = original(joint, inputs, *args, **kwargs)
            recomputed = [n for n in backward.graph.nodes if n.op == "call_function" and n.meta.get("from_node")]
            board.meet(about(recomputed, "recomputes forward values in the backward graph"))
            return forward, backward

    def aot_module(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # Other backends than Inductor took the partitioner by value, perhaps before we were here.
        theirs: Any = kwargs.get("partition_fn")
        if getattr(theirs, "func", theirs) is min_cut:
            kwargs["partition_fn"] = functools.partial(partition, theirs)
        return original(*args, **kwargs)

    def cse(original: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
        if board.graph is None:
            return original(graph, *args, **kwargs)
        about = functools.partial(board.about, Kind.CSE, board.id(Kind.CSE), "common subexpression elimination (cse)")
        if not board.decide(about()):
            return graph
        merged = original(graph, *args, **kwargs)
        kept = {node.name for node in merged.nodes}
        board.meet(about([node for node in graph.nodes if node.name not in kept]))
        return merged

    yield wrapped(f"torch._inductor.compile_fx:{_MIN_CUT}", partition)
    yield wrapped("torch._dynamo.backends.common:aot_module_simplified", aot_module)
    yield wrapped(f"{_PARTITIONERS}:fx_graph_cse", cse)
