"""`ExportedProgram.module()`. The script gets torch's own module, which it may edit, copy, save or compile."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from torchblame.model.front_ends import NO_BACKEND, FrontEnd
from torchblame.model.protocol.events import Doubt, GraphSeen
from torchblame.target.compare.reference.ambient import never_traced
from torchblame.target.compare.reference.graphs import all_nodes
from torchblame.target.decisions.dynamo.graphs import identify
from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.frontends import handed
from torchblame.target.frontends.export.programs import Programs, Unexported
from torchblame.target.frontends.export.serving import Served

Call = Callable[..., Any]


def module_of(board: Switchboard, programs: Programs, original: Call, program: Any, *args: Any, **kwargs: Any) -> Any:
    if programs.is_busy:
        module = original(program, *args, **kwargs)
        for node in all_nodes(module) if board.graph else ():  # Those earlier nodes may have the names of other ones.
            node.meta.pop("from_node", None)
        return module
    lineage = programs.lineage_of(program)
    module = _Empty() if isinstance(program, Unexported) else original(program, *args, **kwargs)
    if lineage.recipe.given is not None:
        board.emit(unfollowed("a program that was edited, or did not come from torch.export.export", is_seen=True))
    if lineage.recipe.given is not None and not lineage.recipe.steps:
        return module
    lineage = replace(lineage, recipe=lineage.recipe.then(lambda each: each.module(*args, **kwargs)))
    if not lineage.is_off:
        flat = handed.like_dynamos(module)
        graph = identify(board, lineage.recipe.code, flat)
        graph.front_end = FrontEnd.EXPORT
        handed.working_on(graph, flat, lambda: None)
    module._compiled_call_impl = _Calls(board, module, Served(board, lineage, program, module, is_package=False))
    if lineage.is_off:
        module.forward = lineage.recipe.module.__call__
    return module


def unflatten(board: Switchboard, original: Call, *args: Any, **kwargs: Any) -> Any:
    board.emit(unfollowed("an unflattened program"))
    return original(*args, **kwargs)


def unfollowed(what: str, *, is_seen: bool = False) -> Doubt:
    advice = "Call `program.module()` itself, to have it examined."
    return Doubt(f"it also uses {what}, and that still ran exported", advice, "" if is_seen else what)


class _Empty(torch.nn.Module):
    _code = ""


class _Calls:
    """Takes a module's calls, in the place that torch keeps for `Module.compile`. A copy of the module lacks it."""

    def __init__(self, board: Switchboard, module: Any, served: Served) -> None:
        self._board, self._module, self._served, self._code = board, weakref.ref(module), served, module._code
        self._inner, self._is_announced = module._compiled_call_impl, False

    @never_traced
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        run = self._inner or module._call_impl
        if module._code != self._code or _is_being_compiled():  # Edited, it is no longer meant to equal the original.
            return run(*args, **kwargs)
        if not self._is_announced:
            self._is_announced = True
            devices = {each.device.type for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)}
            self._board.emit(
                GraphSeen(NO_BACKEND, tuple(sorted(devices)), torch.cuda.device_count() * ("cuda" in devices))
            )
        return self._served(run, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        self._board.emit(unfollowed("a copy of the exported module"))
        return type(None), ()


_is_being_compiled = torch._C._dynamo.eval_frame.get_eval_frame_callback
