"""Compiled autograd capturing the backward, and handing what it captured to the compiler.

Off, for the capture: the ordinary autograd engine runs. Off, for compiling it: the captured graph runs eagerly.
Off, for duck sizing: the capture's fake inputs have static sizes.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from msgspec import structs

from torchblame.model.decisions.decision import CAPTURE, COMPILE_CAPTURED, Decision, decision_id
from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import Rung, Watch
from torchblame.model.source import distinct, live_frames, pick_sources
from torchblame.target.decisions.compiled_autograd import engine
from torchblame.target.decisions.compiled_autograd.policy import INSTANCE, MODULE, fakeify
from torchblame.target.decisions.dynamo.naming import definition
from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.origins import autograd_node, frames_in
from torchblame.target.patching import Patch, assigned, patches, wrapped


@patches
def hook(board: Switchboard) -> Iterator[Patch]:
    backward = SimpleNamespace(nodes=[])  # The autograd nodes of the backward pass that is under way.

    def enable(original: Callable[..., Any], compiler: Callable[[Any], Any], *args: Any, **kwargs: Any) -> Any:
        if board.plan.rung is Rung.NONE or not board.allows(Kind.COMPILED_AUTOGRAD, [CAPTURE]):
            return nullcontext()
        return original(functools.partial(compile_captured, compiler), *args, **kwargs)

    def compile_captured(compiler: Callable[[Any], Any], gm: Any) -> Any:
        if board.decide(_decision(Kind.COMPILED_AUTOGRAD, COMPILE_CAPTURED, "compiling the captured backward")):
            return compiler(gm)
        return torch.compiler.disable(lambda *args: list(_ReportingInterpreter(gm, board).run(*args)))

    def begin_capture(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        board.decide(_capture())
        return original(*args, **kwargs)

    def wrap_fake(original: Callable[..., Any], instance: Any, tensor: Any, source: Any) -> Any:
        id = decision_id(Kind.DUCK_SIZING, "compiled_autograd")
        detail = 'torchblame.compiled_autograd(shapes="static") captures with static sizes'
        if board.decide(_decision(Kind.DUCK_SIZING, id, "duck sizing of the backward's inputs", detail)):
            return original(instance, tensor, source)
        return fakeify(instance, tensor, source, "static")

    def set_node_origin(original: Callable[..., Any], instance: Any, name: str, index: int, *args: Any) -> None:
        original(instance, name, index, *args)
        # Later stages copy this trace, so every decision in the backward gets the line of its forward.
        if 0 < index <= len(backward.nodes) and (node := backward.nodes[index - 1]).name() == name:
            origin = torch.fx.traceback.get_current_meta().get("stack_trace", "")
            torch.fx.traceback.set_stack_trace([engine.forward_trace(node), origin])

    def unbox_and_run(original: Callable[..., Any], wrapper: Any, *args: Any) -> Any:
        # AOTAutograd gets a captured graph inside this wrapper, through which no node's origin would come.
        if board.graph is None:
            return original(wrapper, *args)
        with torch.fx.traceback.preserve_node_meta():
            return torch.fx.Interpreter(wrapper.gm).run(*wrapper.unflatten_fn(list(args)))

    yield wrapped(f"{MODULE}:_enable", enable, takes=("compiler_fn",))
    yield wrapped("torch._dynamo.utils:GmWrapper.forward", unbox_and_run)
    yield wrapped(f"{INSTANCE}.begin_capture", begin_capture)
    yield wrapped(f"{INSTANCE}.wrap_fake", wrap_fake, takes=("self", "x", "source"))
    yield wrapped(f"{INSTANCE}.set_node_origin", set_node_origin, takes=("self", "node_name", "nodecall_index"))
    if Watch.FORWARD_LINES in board.plan.watch:
        yield engine.around_backward(lambda nodes: assigned(backward, nodes=nodes))


def _capture() -> Decision:
    return _decision(Kind.COMPILED_AUTOGRAD, CAPTURE, "capture of the backward")


def _decision(kind: Kind, id: str, name: str, detail: str = "") -> Decision:
    return Decision(kind, id, name, source=pick_sources(live_frames()), detail=detail)


class _ReportingInterpreter(torch.fx.Interpreter):
    """Runs a captured graph eagerly. If a step raises, reports the autograd nodes and hooks that it involves."""

    def __init__(self, gm: Any, board: Switchboard) -> None:
        super().__init__(gm)
        self.board = board
        self.extra_traceback = False

    def run_node(self, node: Any) -> Any:
        try:
            return super().run_node(node)
        except Exception:
            self._report(node)
            raise

    def _report(self, node: Any) -> None:
        # A step that chokes on a missing gradient is a victim of the node that gave none.
        missing = [x for x in node.all_input_nodes if self.env.get(x) is None]
        traces = [x.meta.get("stack_trace") or "" for x in (*missing, node, *node.all_input_nodes)]
        hooks = [value for x in node.all_input_nodes if hasattr(value := self.env.get(x), "__code__")]
        names = [*(f"hook {hook.__name__}" for hook in hooks), *filter(None, map(autograd_node, traces))]
        lines = [
            *(source for hook in hooks for source in definition(hook.__code__)),
            *(source for trace in traces for source in pick_sources(frames_in(trace))),
        ]
        capture = _capture()
        self.board.meet(
            structs.replace(capture, ops=tuple(dict.fromkeys(names)), source=distinct([*lines, *capture.source]))
        )
