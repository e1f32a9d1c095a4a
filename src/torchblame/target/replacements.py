"""Remembers where a node came from when Inductor replaces it with nodes that do not say.

That goes under a key of our own, since torch's keys would change the names in the generated code.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torchblame.target.patching import Patch, patches, wrapped

_REPLACED = "torchblame_replaced"
# Not the stack of modules: it holds classes, and torch drops it before pickling a graph only under its own key.
_ORIGIN_KEYS = ("from_node", "seq_nr", "stack_trace")
_PATTERN = "torch._inductor.pattern_matcher:ReplacementPatternEntry.replace_with_graph"


def origin_of(node: Any) -> Mapping[str, Any]:
    """Returns the metadata that says where a node came from.

    The `copy_` that writes a mutated input back has none, and goes by the node of its value.
    """
    if _REPLACED not in node.meta and _writes_back(node):
        node = node.args[1]
    meta: Mapping[str, Any] = node.meta.get(_REPLACED, node.meta)
    return meta


@patches
def noting_replacements() -> Iterator[Patch]:
    def write_to_view(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        node = original(*args, **kwargs)
        _inherit(node, origin_of(node.next))  # torch puts it just before the node that it replaces.
        return node

    def pattern(original: Callable[..., Any], match: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        origin, known = origin_of(match.output_node()), set(graph.nodes)
        result = original(match, graph, *args, **kwargs)
        for node in set(graph.nodes) - known:
            _inherit(node, origin)
        return result

    def first_passes(original: Callable[..., Any], gm: Any, *args: Any, **kwargs: Any) -> Any:
        # They drop the node of `x.copy_(y)`, after which the value that is written back has the line that made `y`.
        for node in filter(_writes_back, gm.graph.nodes):
            _note(node, origin_of(node))
        return original(gm, *args, **kwargs)

    yield wrapped("torch._inductor.compile_fx:_recursive_joint_graph_passes", first_passes, takes=("gm",))
    yield wrapped("torch._inductor.fx_passes.reinplace:graph_call_function", write_to_view, takes=("graph", "fn"))
    yield wrapped(_PATTERN, pattern, takes=("match", "graph"))


def _writes_back(node: Any) -> bool:
    is_bare_copy = str(node.target) == "aten.copy_.default" and not node.meta.get("from_node")
    return is_bare_copy and len(node.args) > 1 and hasattr(node.args[1], "meta")


def _inherit(node: Any, origin: Mapping[str, Any]) -> None:
    # A `from_node` alone says nothing: when torch tracks provenance, it points into the pattern's own graph.
    if "seq_nr" not in node.meta and not node.meta.get("stack_trace"):
        _note(node, origin)


def _note(node: Any, origin: Mapping[str, Any]) -> None:
    node.meta[_REPLACED] = {key: origin[key] for key in _ORIGIN_KEYS if key in origin}
