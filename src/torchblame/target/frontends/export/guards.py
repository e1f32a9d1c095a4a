"""Notes each condition on sizes that tracing relies on, with the line and the op that asked for it."""

import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch

from torchblame.debug_log import swallowing
from torchblame.model.source import Source, live_frames, pick_sources
from torchblame.target.frontends.export.sites import site_in
from torchblame.target.origins import frames_in, op_name
from torchblame.target.patching import Patch, patches, replaced, resolve, wrapped

_GUARD = "torch.fx.experimental.symbolic_shapes:ShapeGuard"


@dataclass(frozen=True)
class Guard:
    condition: Any
    source: tuple[Source, ...]
    op: str
    """Empty if the program's own Python asked, as in an `if` or a `range`."""
    expression: str = ""
    """That Python, if it is known."""

    @property
    def fixes_a_size(self) -> bool:
        is_equation = type(self.condition).__name__ == "Equality"
        return is_equation and sorted((side.is_Symbol, side.is_number) for side in self.condition.args) == _FIXING


_FIXING = [(False, True), (True, False)]


@dataclass
class Guards:
    found: list[Guard] = field(default_factory=list)
    symbols: dict[Any, tuple[int, int]] = field(default_factory=dict)
    """For each symbol, the place of an input among the example's leaves, and a dimension."""

    @patches
    def recording(self, examples: list[Any]) -> Iterator[Patch]:
        guard, places = resolve(_GUARD), {id(each): place for place, each in enumerate(examples)}

        def make_guard(condition: Any, *args: Any, **kwargs: Any) -> Any:
            with swallowing("noting a guard of export's"):
                if all(condition != each.condition for each in self.found):
                    source, here = _traced_lines(), site_in()
                    op = op_in(traceback.walk_stack(sys._getframe()))
                    self.found.append(Guard(condition, source, op, here.expression * (here.source == source)))
            return guard(condition, *args, **kwargs)

        def from_tensor(original: Callable[..., Any], mode: Any, tensor: Any, **options: Any) -> Any:
            fake = original(mode, tensor, **options)
            if id(tensor) in places and not fake.is_nested:
                for dim, size in enumerate(fake.shape):
                    if isinstance(size, torch.SymInt) and size.node._expr.is_Symbol:
                        self.symbols.setdefault(size.node._expr, (places[id(tensor)], dim))
            return fake

        yield replaced(_GUARD, make_guard)
        yield wrapped("torch._subclasses.fake_tensor:FakeTensorMode.from_tensor", from_tensor, takes=("self", "tensor"))


def _traced_lines() -> tuple[Source, ...]:
    """Returns the lines that are being traced: by Dynamo, from a graph, or by running them."""
    in_dynamo = [(each.filename, each.lineno or 0) for each in reversed(torch._guards.TracingContext.extract_stack())]
    in_graph = frames_in(torch.fx.traceback.get_current_meta().get("stack_trace") or "")
    return pick_sources([*in_dynamo, *in_graph, *live_frames()])


def op_in(stack: Iterable[tuple[FrameType, int]]) -> str:
    """Returns the outermost op that is being traced in these frames, which go from the inside out."""
    found = ""
    for frame, _ in stack:
        name = frame.f_code.co_name
        if name in ("__torch_function__", "run_node", "get_fake_value"):
            values = frame.f_locals
            node = values.get("n", values.get("node"))
            if isinstance(node, torch.fx.Node) and node.op.startswith("call"):
                found = op_name(node)
            elif function := values.get("func"):
                is_op = isinstance(function, torch._ops.OpOverload)
                found = str(function) if is_op else getattr(function, "__name__", found)
    return found
