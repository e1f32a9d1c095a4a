"""Copies FX graphs into plain data. It only reads: asking a symbolic size for its value would add a guard."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from torchblame.model.source import Frame, Owner, Source, owner, source_at
from torchblame.model.trace import FxGraph, Op, OpKind
from torchblame.target.origins import frames_in, op_name
from torchblame.target.patching import resolve
from torchblame.target.replacements import origin_of
from torchblame.target.trace.dtypes import retyped
from torchblame.target.trace.recorder import RecordedGraph

MOST_LISTED, LONGEST_ARGUMENT = 12, 80
_KINDS = {"placeholder": OpKind.INPUT, "get_attr": OpKind.PARAMETER, "output": OpKind.OUTPUT}


class NodeSnapshot(NamedTuple):
    """A node at one moment. FX replaces a node's arguments and never edits them, so nothing need be copied."""

    node: Any
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    value: Any
    """Its fake tensor, which a pass may have left out of date."""

    @property
    def op(self) -> str:
        return str(self.node.op)

    @property
    def inputs(self) -> list[Any]:
        found: list[Any] = []
        torch.fx.node.map_arg((self.args, self.kwargs), found.append)
        return found

    @property
    def arguments(self) -> str:
        return ", ".join([*map(_written, self.args), *(f"{k}={_written(v)}" for k, v in self.kwargs.items())])


class GraphSnapshot:
    """A graph at one moment. One is taken around every pass, so it makes no object for each node."""

    def __init__(self, graph: Any) -> None:
        nodes = list(graph.nodes)
        self._columns = nodes, [n.target for n in nodes], [n.args for n in nodes], [n.kwargs for n in nodes]
        self._values = [n.meta.get("val", n.meta.get("example_value")) for n in nodes]

    def is_same(self, other: "GraphSnapshot") -> bool:
        pairs = zip(self._columns, other._columns, strict=True)
        return all(len(ours) == len(theirs) and all(map(operator.is_, ours, theirs)) for ours, theirs in pairs)

    @property
    def states(self) -> list[NodeSnapshot]:
        return list(map(NodeSnapshot, *self._columns, self._values))


def whole(subject: RecordedGraph, gm: Any, *, readable: bool = False) -> FxGraph:
    states = GraphSnapshot(gm.graph).states
    dtypes = retyped(states) if subject.has_stale_dtypes else {}
    return copied(subject, states, dtypes, gm.print_readable(print_output=False) if readable else "")


def copied(
    subject: RecordedGraph, states: Iterable[NodeSnapshot], dtypes: Mapping[Any, Any], readable: str = ""
) -> FxGraph:
    """`dtypes` has those of the nodes whose fake tensors are out of date."""
    places: dict[tuple[Source, ...], int] = {}
    ops = []
    for state in states:
        node, kind = state.node, _KINDS.get(state.op, OpKind.CALL)
        target, place, origin = op_name(state), None, None
        if kind is OpKind.INPUT:
            target, kind = subject.inputs.get(node.name, (node.name, kind))
        elif kind is OpKind.CALL:
            is_dynamos = "val" not in node.meta and node.name in subject.origins.op_sources
            meta = origin_of(node)
            origin = node.name if is_dynamos else subject.origins.anchor(meta)
            if sources := subject.origins.op_sources.get(origin or "") or subject.origins.sources(meta):
                place = places.setdefault(sources, len(places))
        inputs = tuple(dict.fromkeys(read.name for read in state.inputs))
        value = tensor_type(dtypes[node], state.value.shape) if node in dtypes else _value(state.value)
        ops.append(Op(node.name, target, kind, state.arguments, inputs, value, place, origin))
    return FxGraph(tuple(ops), tuple(places), readable)


def with_torchs_line(node: Any, sources: tuple[Source, ...]) -> tuple[Source, ...]:
    """Puts torch's own line first for an op with no other, as in an optimizer, whose ops all share one `step()`."""
    frames = frames_in(node.meta.get("stack_trace") or "") or _forward_of(node)
    if not frames or any(owner(file) is not Owner.TORCH for file, _ in frames):
        return sources
    return (source_at(*frames[0], sources[0].module if sources else None), *sources[-1:])


def _forward_of(node: Any) -> tuple[Frame, ...]:
    """Returns the last line of the `forward` of the innermost module that the node is in."""
    kinds = [kind for _, kind in (node.meta.get("nn_module_stack") or {}).values()]
    code = getattr(getattr(kinds[-1], "forward", None), "__code__", None) if kinds else None
    return ((code.co_filename, max(line or 0 for *_, line in code.co_lines())),) if code else ()


def tensor_type(dtype: Any, sizes: Iterable[Any]) -> str:
    short = resolve("torch.fx.graph:dtype_abbrs").get(dtype, dtype)
    return f"{short}[{', '.join(map(str, sizes))}]"


def _value(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return "nested tensor" if value.is_nested else tensor_type(value.dtype, value.shape)
    if isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        return f"Sym({value})"
    if isinstance(value, (list, tuple)):
        return f"{len(value)} values" if len(value) > 3 else f"({', '.join(_value(item) or '-' for item in value)})"
    return ""


def _written(argument: Any) -> str:
    if isinstance(argument, torch.fx.Node):
        return str(argument.name)
    if isinstance(argument, (list, tuple)):
        more = [f"... {len(argument) - MOST_LISTED} more"] if len(argument) > MOST_LISTED else []
        return f"[{', '.join([*map(_written, argument[:MOST_LISTED]), *more])}]"
    if isinstance(argument, slice):
        return f"slice({_written(argument.start)}, {_written(argument.stop)}, {_written(argument.step)})"
    return _value(argument) if isinstance(argument, torch.Tensor) else repr(argument)[:LONGEST_ARGUMENT]
