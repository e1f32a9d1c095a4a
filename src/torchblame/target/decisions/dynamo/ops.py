"""One op of Dynamo's graph. Off: the op runs eagerly, and the ops before and after it are compiled apart."""

import operator
import os
from collections import Counter
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from torchblame.model.decisions.decision import decision_id
from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.remedies import RemedyKind
from torchblame.target.decisions.dynamo.body_ops import hide_those_off
from torchblame.target.decisions.dynamo.fake_kernels import is_taken_out
from torchblame.target.decisions.dynamo.splitting import compile_runs
from torchblame.target.decisions.switchboard import Backend, Switchboard
from torchblame.target.higher_order.plain import made_plain
from torchblame.target.origins import numbered, op_name


def compile_allowed(board: Switchboard, gm: Any, example_inputs: list[Any], backend: Backend) -> Any:
    """Gives the backend each run of ops that are on."""
    graph = board.graph
    assert graph is not None
    seen: Counter[str] = Counter()
    allowed = {}
    for node in filter(_is_op, gm.graph.nodes):
        # Every recompile of a function shares these ids, since some failures take several of its graphs.
        line = next((f"{os.path.basename(s.file)}:{s.line}" for s in graph.op_sources.get(node.name, ())), "-")
        id = decision_id(Kind.OP, graph.function_id, numbered(f"{line}/{op_name(node)}", seen, "#"))
        on = board.decide(board.about(Kind.OP, id, graph.label(node), [node]))
        allowed[node] = on and not is_taken_out(board, RemedyKind.SPLIT, node)
        if allowed[node]:
            hide_those_off(board, node)
    if all(allowed.values()):
        return backend(gm, example_inputs)
    if not any(allowed.values()):
        return made_plain(gm).forward
    return compile_runs(gm, example_inputs, allowed, backend)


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
