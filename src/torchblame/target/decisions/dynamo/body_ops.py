"""One op in the body of a higher-order op. Off: it runs eagerly, and the rest of the body is still compiled.

flex_attention's kernel can hold no eager op. So with any of its ops off, or itself, it is compiled as plain ops.
"""

import os
from collections import Counter
from typing import Any

from msgspec import structs

from torchblame.model.decisions.decision import decision_id
from torchblame.model.decisions.kinds import Kind
from torchblame.model.programs.script import may_draw
from torchblame.model.source import distinct
from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.higher_order import opaque, plain
from torchblame.target.higher_order.bodies import bodies_of, higher_order_name
from torchblame.target.origins import numbered, op_name


def hide_those_off(board: Switchboard, call: Any) -> None:
    """Offers the ops in the bodies that this node of Dynamo's graph calls, if it calls any."""
    for body in bodies_of(call):
        seen: Counter[str] = Counter()
        off = [node for node in filter(_can_run_apart, body.gm.graph.nodes) if not _is_on(board, node, call, seen)]
        for node in off:
            opaque.hide(node)
        if off:
            body.gm.recompile()
        if higher_order_name(body.call) == "flex_attention" and (not _is_on(board, body.call, call, Counter()) or off):
            body.call.target = plain.attention
            body.call.graph.owning_module.recompile()


def _can_run_apart(node: Any) -> bool:
    """Leaves out random ops, whose backward would draw anew, and indexing, which flex_attention rewrites."""
    name = op_name(node)
    return not (higher_order_name(node) or name == "getitem" or may_draw(name)) and opaque.can_hide(node)


def _is_on(board: Switchboard, node: Any, call: Any, seen: Counter[str]) -> bool:
    graph = board.graph
    assert graph is not None
    # Every call of a body shares these ids, as in the layers of a model.
    line = next((f"{os.path.basename(s.file)}:{s.line}" for s in graph.sources(node.meta)), "-")
    id = decision_id(Kind.BODY_OP, graph.function_id, numbered(f"{line}/{op_name(node)}", seen, "#"))
    decision = board.about(Kind.BODY_OP, id, graph.label(node), [node])
    source = distinct([*decision.source, *graph.sources(call.meta)])
    return board.decide(structs.replace(decision, ops=(op_name(node), op_name(call)), source=source))
