"""Inductor's work on the forward or the backward graph, and CUDA graphs for it.

Off, for a direction: that ATen graph runs eagerly. Off, for CUDA graphs: the kernels are launched one by one.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchblame.model.decisions.decision import Decision
from torchblame.model.decisions.kinds import Kind
from torchblame.target.decisions.rungs import boxed
from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.origins import Graph
from torchblame.target.patching import Patch, compiling_in_process, patches, resolve, wrapped

_COMPILE_FX = "torch._inductor.compile_fx"


@patches
def hook(board: Switchboard) -> Iterator[Patch]:
    # The backward is compiled at the first backward(), long after Dynamo has returned.
    graphs: dict[int | None, Graph] = {}
    view_to_reshape = resolve(f"{_COMPILE_FX}:view_to_reshape")
    switch = resolve("torch._inductor.utils:BoxedBool")

    def compile_inner(original: Callable[..., Any], gm: Any, *args: Any, **kwargs: Any) -> Any:
        number = kwargs.get("graph_id")
        graph = graphs.get(number, board.graph)
        if graph is None:
            return original(gm, *args, **kwargs)
        if number is not None:
            graphs[number] = graph
        direction = "backward" if kwargs.get("is_backward") else "forward"
        with board.within(graph, direction), board.compiling():
            if not board.decide(_whole(board, Kind.DIRECTION, f"{direction} graph", gm)):
                # Its inputs may come from compiled code, in a layout that a view would refuse.
                view_to_reshape(gm)
                gm.recompile()
                return boxed(gm)
            wanted = kwargs.get("cudagraphs")
            wanted = torch._inductor.config.triton.cudagraphs if wanted is None else wanted
            if wanted and not board.decide(_whole(board, Kind.CUDAGRAPHS, "CUDA graphs", gm)):
                kwargs["cudagraphs"] = switch(False)
            return original(gm, *args, **kwargs)

    yield wrapped(f"{_COMPILE_FX}:_compile_fx_inner", compile_inner, takes=("gm",))
    yield compiling_in_process()


def _whole(board: Switchboard, kind: Kind, name: str, gm: Any) -> Decision:
    return board.about(kind, board.id(kind), name, list(gm.graph.nodes))
