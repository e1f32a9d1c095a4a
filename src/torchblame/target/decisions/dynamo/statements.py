"""Dynamo tracing one statement of a frame. Off: the frame runs eagerly from that statement on.

Dynamo cannot stop inside a loop, a `with` or a `try`, so each of those is one statement. So is a call, with all
that is inlined into it.
"""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from msgspec import structs

from torchblame.model.decisions.decision import Decision, decision_id
from torchblame.model.decisions.kinds import Kind
from torchblame.model.source import Owner, live_frames, owner, pick_sources
from torchblame.target.decisions.dynamo.frames import graph_break
from torchblame.target.decisions.dynamo.naming import function_id, function_name
from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.origins import MOST_OPS, op_name
from torchblame.target.patching import Patch, patches, wrapped


@patches
def hook(board: Switchboard) -> Iterator[Patch]:
    def starts_line(original: Callable[..., Any], tx: Any, line: int) -> None:
        original(tx, line)
        code = tx.f_code
        is_theirs = owner(code.co_filename) in (Owner.USER, Owner.LIBRARY)
        in_a_block = tx.stack or tx.block_stack or getattr(tx.current_instruction, "exn_tab_entry", None)
        if not board.steering or not is_theirs or in_a_block:
            return
        if line == code.co_firstlineno and code.co_name != "<lambda>":
            return
        id = decision_id(Kind.STATEMENT, function_id(code), line)
        if tx is not tx.output.root_tx:
            # Stopping here makes this function a frame of its own, in which the statement comes up again.
            if board.is_named_off(id) and not board.allows(Kind.STATEMENT, [id]):
                tx.dispatch_table = _EmptyDispatchTable()
            return
        if board.touches(Kind.STATEMENT):
            # Dynamo would not stop before the graph has two ops, and would give up the whole frame.
            tx.is_non_empty_graph = lambda: True
        source = pick_sources([(code.co_filename, line), *live_frames()])
        decision = Decision(Kind.STATEMENT, id, f"line {line} of {function_name(code)}", source=source)
        tx.output.torchblame_statement = decision
        if not board.decide(decision):
            tx.dispatch_table = _EmptyDispatchTable()

    def run_node(original: Callable[..., Any], output: Any, node: Any, *args: Any, **kwargs: Any) -> Any:
        # The newest op comes first, so that an op which cannot be traced is at the front.
        if (decision := getattr(output, "torchblame_statement", None)) and decision.ops[:1] != (op_name(node),):
            ops = tuple(dict.fromkeys([op_name(node), *decision.ops]))[:MOST_OPS]
            output.torchblame_statement = structs.replace(decision, ops=ops)
            board.meet(output.torchblame_statement)
        return original(output, node, *args, **kwargs)

    translator = "torch._dynamo.symbolic_convert:InstructionTranslatorBase"
    yield wrapped(f"{translator}.starts_line", starts_line, takes=("self", "lineno"))
    yield wrapped("torch._dynamo.utils:run_node", run_node, takes=("tracer", "node"))


class _EmptyDispatchTable:
    """A table of instructions in which none is supported, so that Dynamo stops in its own usual way."""

    def __getitem__(self, opcode: int) -> NoReturn:
        raise graph_break()
