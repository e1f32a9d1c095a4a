"""The scheduler's nodes, before and after fusion."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torchblame.model.trace import Buffer, Node, NodeKind, Schedule
from torchblame.target.decisions.inductor.lowerings import computed_by
from torchblame.target.patching import replaced, resolve, wrapped
from torchblame.target.trace.fx import tensor_type
from torchblame.target.trace.recorder import Hooks, Recorder

_SCHEDULER = "torch._inductor.scheduler"
# A subclass that we have never heard of is drawn as its nearest base that we have.
_KINDS = {
    "ForeachKernelSchedulerNode": NodeKind.FOREACH,
    "OuterLoopFusedSchedulerNode": NodeKind.OUTER_LOOP,
    "FusedSchedulerNode": NodeKind.FUSED,
    "ExternKernelSchedulerNode": NodeKind.EXTERN,
    "NopKernelSchedulerNode": NodeKind.NOP,
    "SchedulerNode": NodeKind.PLAIN,
}


def hooks(recorder: Recorder) -> Hooks:
    def log(stage: str, original: Callable[..., Any], nodes: Sequence[Any]) -> Any:
        if recorder.part:
            with recorder.guard("a schedule"):
                recorder.of_lowering(**{stage: schedule_of(recorder, nodes)})
        return original(nodes)

    for stage in ("pre_fusion", "post_fusion"):
        yield "schedules", wrapped(f"torch._inductor.debug:log_ir_{stage}", functools.partial(log, stage))


def schedule_of(recorder: Recorder, nodes: Sequence[Any]) -> Schedule:
    texts = []
    # For Triton, torch would generate each node's kernel just to print it, and generating code changes state.
    with (
        recorder.guard("the text of a schedule"),
        replaced(f"{_SCHEDULER}:BaseSchedulerNode._debug_str_for_device", lambda node: []),
    ):
        for node in nodes:
            with recorder.guard(f"the text of a {type(node).__name__}"):
                texts.append(f"{node.debug_str()}\n\n\n")
    return Schedule(tuple(_node(recorder, node) for node in nodes), "".join(texts))


def _node(recorder: Recorder, node: Any) -> Node:
    type_name = type(node).__name__
    name = f"{type_name}@{id(node):x}"
    with recorder.guard(f"a {type_name}"):
        name = node.get_name()
        kind = next((_KINDS[base.__name__] for base in type(node).__mro__ if base.__name__ in _KINDS), NodeKind.UNKNOWN)
        if members := tuple(_node(recorder, member) for member in getattr(node, "snodes", ())):
            # torch joins the names of all members, which for a foreach node may be hundreds.
            short = name if len(name) <= 40 else f"{name.partition('_')[0]}..{name.rpartition('_')[2]}"
            return Node(short, kind, type_name, members)
        return Node(
            name,
            NodeKind.TEMPLATE if node.is_template() else kind,
            type_name,
            ops=tuple(op.name for op in computed_by(node, is_loop=kind is NodeKind.PLAIN)),
            reads=tuple(sorted({read.name for read in node.read_writes.reads if type(read).__name__ != "WeakDep"})),
            writes=tuple(Buffer(output.get_name(), _value(output.node)) for output in node.get_outputs()),
            reduction=bool(node.is_reduction()),
        )
    return Node(name, NodeKind.UNKNOWN, type_name)


def _value(buffer: Any) -> str:
    """Returns a buffer's dtype and shape as text, or nothing if it is not one tensor, as for an extern's tuple."""
    layout = getattr(buffer, "layout", None)
    return tensor_type(layout.dtype, layout.size) if isinstance(layout, resolve("torch._inductor.ir:Layout")) else ""
