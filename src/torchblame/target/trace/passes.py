"""What each pass changed."""

import functools
from collections.abc import Callable
from difflib import SequenceMatcher
from typing import Any

import torch

from torchblame.model.trace import Pass
from torchblame.target.decisions.inductor.passes import OBSERVER, PHASES, observed_name, own_name
from torchblame.target.origins import op_name
from torchblame.target.patching import wrapped
from torchblame.target.trace.dtypes import retyped
from torchblame.target.trace.fx import GraphSnapshot, NodeSnapshot, copied
from torchblame.target.trace.recorder import Hooks, RecordedGraph, Recorder

_PASSES = "torch._inductor.fx_passes"
# Passes that torch calls directly, and not through its observer. Each takes the graph first.
_UNOBSERVED = (
    f"{_PASSES}.pre_grad:fuse_fx",
    f"{_PASSES}.pre_grad:numpy_compat_normalization",
    f"{_PASSES}.joint_graph:canonicalize_aten_ir_passes",
    f"{_PASSES}.joint_graph:replace_random_passes",
    "torch._inductor.compile_fx:view_to_reshape",
)


def hooks(recorder: Recorder) -> Hooks:
    def watch(target: Any, name: Callable[[], str], phase: str | None, apply: Callable[[], Any]) -> Any:
        subject = recorder.subject
        if subject is None or recorder.in_pass:
            return apply()
        before = result = None
        with recorder.guard("a pass"):
            before = GraphSnapshot(getattr(target, "graph", target))
        recorder.in_pass, finished = True, False
        try:
            result = apply()
            finished = True
            return result
        finally:
            recorder.in_pass = False
            if before is not None:
                with recorder.guard("a pass"):
                    holder = result if hasattr(result, "graph") else target
                    after = GraphSnapshot(getattr(holder, "graph", holder))
                    change = {} if before.is_same(after) else _change(subject, before.states, after.states)
                    when = phase or _phase(recorder, getattr(target, "graph", target))
                    recorder.of_graph(passes=(Pass(name(), when, recorder.part, **change, finished=finished),))

    def observed(original: Callable[..., Any], observer: Any, pass_fn: Any) -> Any:
        name = functools.partial(observed_name, observer, pass_fn)
        return watch(observer.gm, name, PHASES.get(observer.subsystem), lambda: original(observer, pass_fn))

    def patterns(original: Callable[..., Any], matcher: Any, gm: Any, *args: Any, **kwargs: Any) -> Any:
        apply = functools.partial(original, matcher, gm, *args, **kwargs)
        return watch(gm, lambda: str(matcher.pass_name or "patterns"), None, apply)

    def unobserved(original: Callable[..., Any], gm: Any, *args: Any, **kwargs: Any) -> Any:
        return watch(gm, lambda: own_name(original), None, functools.partial(original, gm, *args, **kwargs))

    for method in ("apply_graph_pass", "apply_gm_pass"):
        yield "passes", wrapped(f"{OBSERVER}.{method}", observed, takes=("self", "pass_fn"))
    yield "patterns", wrapped("torch._inductor.pattern_matcher:PatternMatcherPass.apply", patterns, takes=("self",))
    for path in _UNOBSERVED:
        yield "a pass", wrapped(path, unobserved)


def _phase(recorder: Recorder, graph: Any) -> str:
    if recorder.part:
        return "post-grad"
    return "joint" if any("val" in node.meta for node in graph.nodes) else "pre-grad"


def _change(subject: RecordedGraph, before: list[NodeSnapshot], after: list[NodeSnapshot]) -> dict[str, Any]:
    """Returns the fields of a `Pass` that say what it did. Nodes are matched by name: a pass may copy the graph."""
    old, new = ({state.node.name: state for state in states} for states in (before, after))
    touched = {name for name in {*old, *new} if name not in old or name not in new or _differ(old[name], new[name])}
    if not touched and list(old) != list(new):
        kept = SequenceMatcher(None, list(old), list(new), autojunk=False).get_matching_blocks()
        touched = set(old).difference(*(list(old)[start : start + size] for start, _, size in kept))
    if not touched:
        return {}
    earlier = retyped(before) if subject.has_stale_dtypes else {}
    suspects = {name for name in touched & new.keys() if name not in old or _may_retype(old[name], new[name])}
    later = retyped(after, None if subject.has_stale_dtypes else suspects)
    subject.has_stale_dtypes |= bool(later)
    near = set(touched)
    for state in (*before, *after):
        inputs = {node.name for node in state.inputs}
        if state.node.name in touched and state.op != "output":
            near |= inputs
        elif not touched.isdisjoint(inputs):
            near.add(state.node.name)
    return {
        "touched": tuple(name for name in {**old, **new} if name in touched),
        "before": copied(subject, (state for state in before if state.node.name in near), earlier),
        "after": copied(subject, (state for state in after if state.node.name in near), later),
    }


def _may_retype(old: NodeSnapshot, new: NodeSnapshot) -> bool:
    def dtypes(state: NodeSnapshot) -> list[Any]:
        given = [
            each.meta.get("val") if hasattr(each, "meta") else each for each in (*state.args, *state.kwargs.values())
        ]
        return [each if isinstance(each, torch.dtype) else getattr(each, "dtype", type(each)) for each in given]

    return old.target is not new.target or dtypes(old) != dtypes(new)


def _differ(old: NodeSnapshot, new: NodeSnapshot) -> bool:
    if old.target is new.target and old.args is new.args and old.kwargs is new.kwargs:
        return False
    # `==` on arguments would ask symbolic sizes for their values.
    return (op_name(old), repr((old.args, old.kwargs))) != (op_name(new), repr((new.args, new.kwargs)))
