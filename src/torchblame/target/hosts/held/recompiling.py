"""Compiles one of Dynamo's graphs again, long after Dynamo has handed it over."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from torchblame.target.compare.reference.graphs import concrete, copy_graph, input_names, with_made_up_tensors
from torchblame.target.decisions.dynamo.graphs import compile_as_planned
from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.origins import Graph
from torchblame.target.patching import UnavailableError, resolve

_CODE_IN_MEMORY = (
    "torch._inductor.codecache:CppPythonBindingsCodeCache",
    "torch._inductor.codecache:CppWrapperCodeCache",
    "torch._inductor.codecache:PyCodeCache",
    "torch._inductor.async_compile:CompiledTritonKernels",
)


@dataclass
class KeptGraph:
    """A graph as its backend was given it. The inputs are fake, so it keeps none of the job's tensors alive."""

    graph: Graph
    gm: Any
    examples: list[Any] = field(default_factory=list)
    mode: Any = None
    has_twin: bool = False
    """Whether it was compiled a second time for the comparison, so as to draw eager's random numbers."""

    def note_inputs(self, example_inputs: list[Any]) -> None:
        """Keeps fakes of the inputs. Dynamo must still be compiling, since only it knows which sizes are symbolic.

        A graph that is not Dynamo's gets static sizes.
        """
        if not self.graph.front_end.uses_dynamo:
            shapes = resolve("torch.fx.experimental.symbolic_shapes:ShapeEnv")()
            self.mode = torch._subclasses.FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)
            real = with_made_up_tensors(list(example_inputs))
            self.examples = tree_map_only(torch.Tensor, partial(self.mode.from_tensor, static_shapes=True), real)
            return
        self.mode = torch._guards.TracingContext.get().fake_mode

        def fake(tensor: Any) -> Any:
            is_fake = resolve("torch._subclasses.fake_tensor:is_fake")(tensor)
            return tensor if is_fake else torch._dynamo.utils.to_fake_tensor(tensor, self.mode)

        self.examples = tree_map_only(torch.Tensor, fake, example_inputs)

    @property
    def steps(self) -> tuple[str, ...]:
        return tuple(node.name for node in self.gm.graph.nodes if node.op.startswith("call"))

    @property
    def is_symbolic(self) -> bool:
        has_symbols = resolve("torch.fx.experimental.symbolic_shapes:has_free_symbols")
        values = [node.meta.get("example_value") for node in self.gm.graph.nodes]
        return any(has_symbols(x) for x in tree_leaves(values) if isinstance(x, (torch.SymInt, torch.SymFloat)))

    @property
    def has_backward(self) -> bool:
        outputs = [node.meta.get("example_value") for node in self.gm.graph.output_node().all_input_nodes]
        return any(isinstance(each, torch.Tensor) and each.requires_grad for each in outputs)

    @property
    def input_bytes(self) -> int:
        tensors = (x for x in tree_leaves(self.examples) if isinstance(x, torch.Tensor) and not x.is_nested)
        return sum(math.prod(concrete(list(x.shape))) * x.element_size() for x in tensors)

    @property
    def shapes(self) -> dict[str, list[int]]:
        """The shape of each input tensor in the first call."""
        named = zip(input_names(self.gm), self.examples, strict=False)
        return {name: concrete(list(x.shape)) for name, x in named if isinstance(x, torch.Tensor)}

    def compile(self, board: Switchboard, args: Sequence[Any], *, whole: bool = True, **options: Any) -> Any:
        """Compiles the graph under the board's plan, for a call with these arguments.

        Without `whole`, the board's adapter splits the graph and gives the backend the inputs of each part.
        """
        if not self.graph.front_end.uses_dynamo:
            self.note_inputs(list(args))
        if self.mode.shape_env:  # A compile that raised may have left these, and the next would take them for its own.
            self.mode.shape_env.pending_fresh_unbacked_symbols.clear()
        graph = replace(self.graph, anchors={}, traces={}, outer_node=torch._C._current_autograd_node())
        with torch._guards.tracing(torch._guards.TracingContext(self.mode)), board.within(graph), board.compiling():
            fakes = self.examples if whole else None
            return compile_as_planned(board, graph, copy_graph(self.gm), list(args), fakes, **options)

    @contextmanager
    def settings(self) -> Iterator[None]:
        """Brings back the settings under which it was compiled. The job may have patched them only for that call."""
        with ExitStack() as stack:
            for module, name, value in self.graph.settings:
                if getattr(resolve(module), name) != value:
                    stack.enter_context(resolve(module).patch({name: value}))
            yield


def forget_loaded_kernels() -> None:
    """Makes the next compile load its kernels from the cache folder that is in force, and not from memory."""
    for cache in _CODE_IN_MEMORY:
        with suppress(UnavailableError):
            resolve(cache).cache_clear()
