"""Giving the memory of a buffer that Inductor takes for dead to another buffer.

Off: if a tensor still refers to that memory when the code runs, the new buffer gets a copy of it. A new allocation
would also hide a kernel that reads what it never wrote, or writes out of bounds. This switch leaves both as they are:
the kernels and the plan of memory stay the same, and so do the old contents.
"""

import operator
from collections.abc import Callable
from typing import Any

from torchblame.model.decisions.kinds import Kind
from torchblame.target.decisions.inductor.lowerings import node_key, nodes_of
from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.origins import heads_first, op_name
from torchblame.target.patching import Patch, resolve, wrapped

# The buffer lets go of its storage, so that `memory` is the only user unless some other tensor is alive.
_COPY_IF_IN_USE = """\
memory, place = {0}.untyped_storage(), ({0}.storage_offset(), {0}.size(), {0}.stride())
{0} = {0}.new_empty(0)
{0}.set_(memory.clone() if torch._C._storage_Use_Count(memory._cdata) > 1 else memory, *place)
del memory"""


def hook(board: Switchboard) -> Patch:
    virtual = resolve("torch._inductor.virtualized:V")
    resolve("torch._C:_storage_Use_Count")

    def write(original: Callable[..., Any], line: Any, code: Any) -> None:
        original(line, code)
        if board.graph is None or virtual.graph.cpp_wrapper or line.comm_buffer:
            return
        old, new = nodes_of(line.node), nodes_of(line.reused_as)
        id = board.id(Kind.BUFFER_REUSE, node_key(old[0]) if old else line.node.get_name())
        makers = [_producer(node) for node in old]
        name = f"reuse of the buffer of {op_name(makers[0]) if makers else 'an input'}"
        detail = f"its memory goes to {op_name(new[0])}" if new else ""
        if not board.decide(board.about(Kind.BUFFER_REUSE, id, name, heads_first([makers, new]), detail)):
            code.writelines(_COPY_IF_IN_USE.format(line.reused_as.get_name()).splitlines())

    return wrapped("torch._inductor.codegen.wrapper:ReuseLine.codegen", write, takes=("self", "code"))


def _producer(node: Any) -> Any:
    return node.args[0] if node.target is operator.getitem else node
