"""One pre-grad, joint or post-grad pass over one graph. Off: it is skipped."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from msgspec import structs

from torchblame.model.decisions.kinds import Kind
from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.patching import Patch, patches, resolve, wrapped

OBSERVER = "torch.fx.passes.graph_transform_observer:GraphTransformObserver"
_PRE_GRAD = "torch._inductor.fx_passes.pre_grad"
PHASES = {"pre_grad_passes": "pre-grad", "joint_graph_passes": "joint", "post_grad_passes": "post-grad"}

# Inductor cannot lower a graph that these have not been over.
_REQUIRED = {
    "decompose_auto_functionalized",
    "decompose_map_to_while_loop",
    "decompose_scan_to_while_loop",
    "decompose_triton_kernel_wrapper_functional",
    "fix_auto_functionalized_dtype_views",
    "stable_sort",
}
# Passes that torch calls directly, and not through its observer. Each takes the graph first.
_UNOBSERVED = ("fuse_fx", "numpy_compat_normalization")


class _NodeState(NamedTuple):
    target: object
    arguments: str
    used: bool
    marks: frozenset[str]


@patches
def hook(board: Switchboard) -> Iterator[Patch]:
    pattern_pass = resolve("torch._inductor.pattern_matcher:PatternMatcherPass")

    def run(graph: Any, phase: str, name: str, slot: str, apply: Callable[[], Any], skipped: object) -> Any:
        is_foreign = slot != name
        detail = f"{phase} pass, set as {slot}" if is_foreign else f"{phase} pass"
        about = functools.partial(board.about, Kind.PASS, board.id(Kind.PASS, phase, slot, name), name)
        if not board.decide(structs.replace(about(detail=detail), is_foreign=is_foreign)):
            return skipped
        before = _snapshot(graph)
        result = apply()
        if changed := _changed(before, _snapshot(graph)):
            board.meet(structs.replace(about(changed, detail), is_foreign=is_foreign))
        return result

    def observed(original: Callable[..., Any], observer: Any, function: Any) -> Any:
        # A list of patterns is not one decision: each match is.
        patterns = isinstance(getattr(function, "__self__", None), pattern_pass)
        if board.graph is None or patterns or observer.passname in _REQUIRED:
            return original(observer, function)
        slot, name = observer.passname, observed_name(observer, function)
        if name == "group_batch_fusion_passes":
            slot = name  # torch runs this one under the name of the user's slot.
        phase = PHASES.get(observer.subsystem, "pre-grad" if board.direction is None else "post-grad")
        return run(observer.gm.graph, phase, name, slot, lambda: original(observer, function), None)

    def unobserved(name: str, original: Callable[..., Any], subject: Any, *args: Any, **kwargs: Any) -> Any:
        apply = functools.partial(original, subject, *args, **kwargs)
        if board.graph is None:
            return apply()
        return run(getattr(subject, "graph", subject), "pre-grad", name, name, apply, subject)

    for method in ("apply_graph_pass", "apply_gm_pass"):
        yield wrapped(f"{OBSERVER}.{method}", observed, takes=("self", "pass_fn"))
    for name in _UNOBSERVED:
        yield wrapped(f"{_PRE_GRAD}:{name}", functools.partial(unobserved, name))


def observed_name(observer: Any, function: Any) -> str:
    return own_name(function) if "custom" in observer.passname else str(observer.passname)


def own_name(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", None) or getattr(function, "pass_name", None) or type(function).__name__)


def _snapshot(graph: Any) -> dict[Any, _NodeState]:
    return {
        node: _NodeState(node.target, repr((node.args, node.kwargs)), bool(node.users), frozenset(node.meta))
        for node in graph.nodes
        if node.op.startswith("call")
    }


def _changed(before: dict[Any, _NodeState], after: dict[Any, _NodeState]) -> list[Any]:
    """Returns the nodes that a pass dropped, rewrote, made or rewired, or else those it only marked."""
    both = [node for node in before if node in after]
    dropped = [n for n in before if n not in after or (before[n].used and not after[n].used)]
    rewritten = [n for n in both if before[n].target is not after[n].target]
    made = [n for n in after if n not in before]
    rewired = [n for n in both if before[n].arguments != after[n].arguments]
    marked = [n for n in both if before[n].marks != after[n].marks]
    return list(dict.fromkeys([*dropped, *rewritten, *made, *rewired])) or marked
