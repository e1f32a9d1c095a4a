"""Inductor's work on the forward or the backward graph, and CUDA graphs for it.

Off, for a direction: that ATen graph runs eagerly. Off, for CUDA graphs: the kernels are launched one by one.

The two directions share their CUDA graphs' memory, so each switch does what torch does when it cannot use them itself.
A forward graph without them takes them from its backward too. A backward graph without them still ends the step.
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
            is_compiled = board.decide(_whole(board, Kind.DIRECTION, f"{direction} graph", gm))
            shared = kwargs.get("cudagraphs")
            wanted = torch._inductor.config.triton.cudagraphs if shared is None else shared
            if is_compiled and (not wanted or board.decide(_whole(board, Kind.CUDAGRAPHS, "CUDA graphs", gm))):
                return original(gm, *args, **kwargs)
            if direction == "forward":
                switch.disable(shared)
            device = getattr(kwargs.get("boxed_forward_device_index"), "value", None)
            ends_step = direction == "backward" and device is not None
            if not is_compiled:
                # Its inputs may come from compiled code, in a layout that a view would refuse.
                view_to_reshape(gm)
                gm.recompile()
                return _ending_step(boxed(gm), device) if ends_step else boxed(gm)
            code = original(gm, *args, **kwargs | {"cudagraphs": switch(False)})
            if ends_step and hasattr(code, "current_callable"):  # A graph with no ops is a plain function.
                code.current_callable = _ending_step(code.current_callable, device)
            return code

    yield wrapped(f"{_COMPILE_FX}:_compile_fx_inner", compile_inner, takes=("gm",))
    yield compiling_in_process()


def _ending_step(backward: Callable[[list[Any]], Any], device: Any) -> Callable[[list[Any]], Any]:
    """Tells the forward's CUDA graphs that their backward has come. Until then they may reuse none of their memory."""
    get_manager = resolve("torch._inductor.cudagraph_trees:get_manager")

    def run(args: list[Any]) -> Any:
        if manager := get_manager(device, create_if_none_exists=False):
            manager.set_to_running_backward()
        return backward(args)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _whole(board: Switchboard, kind: Kind, name: str, gm: Any) -> Decision:
    return board.about(kind, board.id(kind), name, list(gm.graph.nodes))
