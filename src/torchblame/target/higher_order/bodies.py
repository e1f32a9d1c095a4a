"""The bodies of the higher-order ops in one of Dynamo's graphs."""

import linecache
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch

_PUBLIC_NAMES = {
    "map_impl": "map",
    "invoke_subgraph": "a nested_compile_region",
    "tag_activation_checkpoint": "checkpoint",
    "autograd_function_apply": "an autograd.Function",
}
_ROLES = {
    "cond": ("true branch", "false branch"),
    "while_loop": ("condition", "body"),
    "flex_attention": ("score_mod", "mask_mod"),
    "autograd_function_apply": ("forward", "backward"),
}


@dataclass(frozen=True)
class Body:
    call: Any
    """The node that calls the higher-order op."""
    gm: Any
    title: str
    """Such as `the condition of while_loop`."""


def higher_order_name(node: Any) -> str | None:
    """Returns the name of the higher-order op that the node calls, if it calls one."""
    return str(node.target.name()) if isinstance(node.target, torch._ops.HigherOrderOperator) else None


def bodies_of(node: Any) -> Iterator[Body]:
    """Yields the graphs that a node is given, each followed by those nested in it."""
    if (name := higher_order_name(node)) is None:
        return
    owner, roles = node.graph.owning_module, iter(_ROLES.get(name, ()))
    for given in node.all_input_nodes:
        gm = getattr(owner, given.target, None) if given.op == "get_attr" else None
        if isinstance(gm, torch.fx.GraphModule):
            yield Body(node, gm, f"the {next(roles, 'body')} of {_PUBLIC_NAMES.get(name, name)}")
            yield from bodies_in(gm)


def bodies_in(gm: Any) -> Iterator[Body]:
    return (body for node in gm.graph.nodes for body in bodies_of(node))


def def_line(code: CodeType) -> int:
    """Returns the line of the `def`. A function's own first line is that of its first decorator."""
    below = enumerate(linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :], code.co_firstlineno)
    return next((number for number, text in below if f"def {code.co_name}(" in text), code.co_firstlineno)
