"""Traces a node of any later graph back to the op in Dynamo's graph, and to the user's lines."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from torchblame.model.front_ends import FrontEnd
from torchblame.model.source import Frame, Source, distinct, pick_sources
from torchblame.target.replacements import origin_of

MOST_OPS, MOST_LINES = 12, 12
_FRAME = re.compile(r'File "(.+?)", line (\d+)')
_AUTOGRAD_NODE = re.compile(r"(\w+) \(NodeCall \d+\)")
_IN_HOOK = re.compile(r'call_hook\(.*?File ".*?", line \d+, in (\S+)', re.DOTALL)
_MODULE_ROOT = re.compile(r"^[LG]\['(\w+)'\]")
_MODULE_STEP = re.compile(r"(?:\._modules)?\[(?:'([^']*)'|(\d+))\]")


@dataclass
class Graph:
    """One graph of Dynamo's, for as long as anything made from it is being compiled."""

    id: str
    name: str
    call_stack: tuple[Frame, ...]
    """The stack of the call that was compiled. A node's own trace may hold nothing but torch's frames."""
    definition: tuple[Source, ...] = ()
    backend: tuple[Any, dict[str, Any]] = field(default_factory=lambda: (None, {}))
    """The script's own backend, and the keywords that it is called with."""
    keywords: dict[str, Any] = field(default_factory=dict)
    """The arguments with which torch.compile would choose the same backend and options."""
    settings: list[tuple[str, str, Any]] = field(default_factory=list)
    """The settings that differed from their defaults while it was compiled. Noted only if it may be captured."""
    op_sources: dict[str, tuple[Source, ...]] = field(default_factory=dict)
    unusual_inputs: dict[str, str] = field(default_factory=dict)
    """For the ops that read an unusual input of the graph, what is unusual about it."""
    outer_node: Any = None
    """The autograd node that was running when its compile began, as in a job that is held in a backward pass."""
    anchors: dict[int, str] = field(default_factory=dict)
    """For each autograd sequence number, the op that made it. Backward nodes have no other link to the forward."""
    function_id: str = ""
    """The id of the function that it was traced from, which all graphs of that function share."""
    inside: dict[str, str] = field(default_factory=dict)
    """For the stack trace of each op in a body, words for where that is. Names repeat from body to body."""
    traces: dict[int, str | None] = field(default_factory=dict)
    """For each autograd sequence number, the stack trace of the op that made it, if that is in a body."""
    launches: dict[str, str] = field(default_factory=dict)
    """For the ops that launch a Triton kernel of the user's, its name."""
    front_end: FrontEnd = FrontEnd.COMPILE
    """If that does not use Dynamo, the graph has been made to look like one of Dynamo's."""

    def anchor(self, meta: Mapping[str, Any]) -> str | None:
        """Returns the name of the op in Dynamo's graph that a node with this metadata came from."""
        if meta.get("stack_trace") in self.inside:
            return None
        name = None
        links = meta.get("from_node")
        while links:
            name = links[0].name if links[0].name in self.op_sources else name
            links = links[0].from_node
        return name or (self.anchors.get(meta["seq_nr"]) if "seq_nr" in meta else None)

    def learn_anchors(self, nodes: Iterable[Any]) -> None:
        for node in nodes:
            if node.meta.get("from_node") and "seq_nr" in node.meta and (anchor := self.anchor(node.meta)):
                self.anchors.setdefault(node.meta["seq_nr"], anchor)

    def sources(self, meta: Mapping[str, Any]) -> tuple[Source, ...]:
        if known := self.op_sources.get(self.anchor(meta) or ""):
            return known
        frames = frames_in(meta.get("stack_trace") or "")
        is_placed = frames or meta.get("nn_module_stack")  # Dynamo leaves out the frames of torch's own modules.
        return pick_sources((*frames, *self.call_stack), _module_path(meta)) if is_placed else ()

    def sources_of(self, nodes: Iterable[Any]) -> tuple[Source, ...]:
        """Returns the lines of several nodes: the innermost line of each, then the lines that called those."""
        return distinct(heads_first([self.sources(origin_of(node)) for node in nodes]))[:MOST_LINES]

    def place(self, node: Any) -> str:
        """Returns the most stable name for where a node came from: its op in Dynamo's graph, or else its line."""
        # Stored plans and workarounds know a node that has no origin by the op whose sequence number is -1.
        return self._place(node, {"seq_nr": -1, **node.meta})

    def _place(self, node: Any, meta: Mapping[str, Any]) -> str:
        if anchor := self.anchor(meta):
            return anchor
        if node.name in self.op_sources and "val" not in node.meta and meta.get("stack_trace") not in self.inside:
            return str(node.name)
        return next((f"line{source.line}" for source in self.sources(meta)), "-")

    def label(self, node: Any) -> str:
        """Returns the node's op and the body or hook that it is in, or what is unusual about its inputs."""
        place = self._place(node, node.meta)
        unusual = self.inside.get(node.meta.get("stack_trace")) or self.unusual_inputs.get(place)
        if kernel := _kernel_in(node) or self.launches.get(place):
            unusual = f"launch of {kernel}"
        if not unusual and (hook := _IN_HOOK.search(node.meta.get("stack_trace") or "")):
            unusual = f"in the hook {hook[1]}"
        return f"{op_name(node)} ({unusual})" if unusual else op_name(node)

    def node_keys(self, nodes: Iterable[Any]) -> dict[Any, str]:
        """Returns a name for each call in a graph. Unlike the node's own, it survives changes to the other nodes."""
        seen: Counter[str] = Counter()
        keys = {}
        for node in nodes:
            if node.op.startswith("call"):
                original = node.meta.get("original_aten")
                via = f"{original}>" if original is not None and str(original) != op_name(node) else ""
                keys[node] = numbered(f"{self.place(node)}/{via}{op_name(node)}", seen, "#")
        return keys


def numbered(name: str, seen: Counter[str], mark: str = "~") -> str:
    """Counts the name in `seen`. Returns `name` the first time, and `name~1`, `name~2` after that."""
    seen[name] += 1
    return name if seen[name] == 1 else f"{name}{mark}{seen[name] - 1}"


def heads_first(groups: Sequence[Sequence[Any]]) -> list[Any]:
    """Returns the first item of each group, and then all the other items."""
    return [item for group in groups for item in group[:1]] + [item for group in groups for item in group[1:]]


def op_name(node: Any) -> str:
    target = node.target
    if node.op == "call_method":
        return f"Tensor.{target}"
    if isinstance(target, str) or type(target).__module__ == "torch._ops":
        return str(target)
    return str(getattr(target, "__name__", type(target).__name__))


def ops_of(nodes: Iterable[Any]) -> tuple[str, ...]:
    """Returns the ops of these nodes, then the ops and autograd nodes that they came from."""
    calls = [node for node in nodes if node.op.startswith("call")]
    originals = (str(node.meta["original_aten"]) for node in calls if node.meta.get("original_aten") is not None)
    captured = filter(None, (autograd_node(node.meta.get("stack_trace") or "") for node in calls))
    named = filter(None, (name for node in calls for name in (op_name(node), _kernel_in(node))))
    return tuple(dict.fromkeys([*named, *originals, *captured]))[:MOST_OPS]


def _kernel_in(node: Any) -> str | None:
    # This module is loaded before the script runs, and torch must not be until the script has set its environment.
    from torchblame.target.higher_order.launches import is_launch, kernel_of, name_of

    return name_of(kernel_of(node)) if is_launch(node) else None


def autograd_node(stack_trace: str) -> str | None:
    """Returns the autograd node that a node captured by compiled autograd is part of."""
    found = _AUTOGRAD_NODE.search(stack_trace) if "NodeCall" in stack_trace else None
    return found[1] if found else None


@lru_cache(maxsize=4096)
def frames_in(stack_trace: str) -> tuple[Frame, ...]:
    """Returns the frames in a node's stack trace, innermost first."""
    return tuple((file, int(line)) for file, line in reversed(_FRAME.findall(stack_trace)))


def _module_path(meta: Mapping[str, Any]) -> str | None:
    """Turns Dynamo's `L['self']._modules['layers'][0]` into `layers.0`."""
    stack = meta.get("nn_module_stack") or meta.get("fwd_nn_module_stack")
    if not stack:
        return None
    path = str(next(reversed(stack.values()))[0])
    if "__import_" in path:  # Dynamo's alias for a Python module, through which it reached a global.
        return None
    path = _MODULE_STEP.sub(lambda step: f".{step[1] or step[2]}", _MODULE_ROOT.sub(r"\1", path))
    return re.sub(r"^(self|fn|mod)(\.|$)", "", path) or None
