"""One op of Dynamo's graph. Off: the op runs eagerly, and the ops before and after it are compiled apart."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.fx.passes.split_module import split_module
from torch.utils._pytree import tree_leaves

from torchblame.compiler.origins import op_name
from torchblame.compiler.rungs import Backend
from torchblame.compiler.switchboard import Switchboard
from torchblame.compiler.traits import input_traits
from torchblame.model.decision import Kind


def compile_allowed(board: Switchboard, gm: Any, example_inputs: list[Any], backend: Backend) -> Any:
    """Gives the backend each run of ops that are on."""
    traits = input_traits(gm, example_inputs)
    allowed = {}
    for node in filter(_is_op, gm.graph.nodes):
        unusual = "; ".join(traits[source] for source in node.all_input_nodes if source in traits)
        name = f"{op_name(node)} ({unusual})" if unusual else op_name(node)
        allowed[node] = board.decide(board.about(Kind.OP, board.id(Kind.OP, node.name), name, [node]))
    if all(allowed.values()):
        return backend(gm, example_inputs)
    if not any(allowed.values()):
        return gm.forward

    # Nothing is reordered: ops may mutate their inputs. Sizes and mode switches stay with the op before them.
    runs, run_of = [next(iter(allowed.values()))], {}
    for node in gm.graph.nodes:
        if allowed.get(node, runs[-1]) != runs[-1]:
            runs.append(allowed[node])
        run_of[node] = len(runs) - 1
    whole = split_module(gm, gm, run_of.__getitem__, keep_original_order=True, keep_original_node_name=True)
    wanted = {f"submod_{index}" for index, on in enumerate(runs) if on}
    with _fake_inputs(example_inputs) as (mode, inputs):
        _Compiler(whole, wanted, backend, mode).run(*inputs)
    return whole.forward


def _is_op(node: Any) -> bool:
    if not node.op.startswith("call"):
        return False
    if node.target is operator.getitem and not _holds_tensor(node.args[0], directly=True):
        return False
    if node.meta.get("example_value") is not None:
        return _holds_tensor(node)
    return any(map(_holds_tensor, node.all_input_nodes))


def _holds_tensor(node: Any, *, directly: bool = False) -> bool:
    value = getattr(node, "meta", {}).get("example_value")
    return any(isinstance(leaf, torch.Tensor) for leaf in ([value] if directly else tree_leaves(value)))


@contextmanager
def _fake_inputs(example_inputs: list[Any]) -> Iterator[tuple[Any, list[Any]]]:
    mode = torch._guards.TracingContext.get().fake_mode
    strict = mode.allow_non_fake_inputs
    mode.allow_non_fake_inputs = True

    def fake(value: Any) -> Any:
        if isinstance(value, list):
            return [fake(item) for item in value]
        return torch._dynamo.utils.to_fake_tensor(value, mode) if isinstance(value, torch.Tensor) else value

    try:
        yield mode, fake(example_inputs)
    finally:
        mode.allow_non_fake_inputs = strict


class _Compiled(torch.nn.Module):
    def __init__(self, function: Any, *, single: bool) -> None:
        super().__init__()
        self.function, self.single = function, single

    def forward(self, *args: Any) -> Any:
        result = self.function(*args)
        return result[0] if self.single else result


class _Compiler(torch.fx.Interpreter):
    """Runs the split graph on fake tensors, which gives each part the inputs to be compiled with."""

    def __init__(self, whole: Any, wanted: set[str], backend: Backend, mode: Any) -> None:
        super().__init__(whole)
        self.wanted, self.backend, self.mode = wanted, backend, mode
        self.extra_traceback = False

    def call_module(self, target: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        part = self.fetch_attr(target)
        run_eagerly = torch.fx.GraphModule(part, _copy(part.graph))
        if target in self.wanted:
            # Backends expect a tuple of outputs.
            output = part.graph.output_node()
            result = output.args[0]
            single = isinstance(result, torch.fx.Node)
            output.args = ((result,) if single else tuple(result or ()),)
            part.recompile()
            setattr(self.module, target, _Compiled(self.backend(part, list(args)), single=single))
        shapes = self.mode.shape_env
        with self.mode, shapes.ignore_fresh_unbacked_symbols() if shapes else nullcontext():
            return run_eagerly(*args, **kwargs)


def _copy(graph: Any) -> Any:
    copied = torch.fx.Graph()
    copied.output(copied.graph_copy(graph, {}))
    return copied
