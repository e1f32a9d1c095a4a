"""The nodes of a graph as lines of Python, from which Dynamo traces the same graph again."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from torchblame.model.programs.program import Step
from torchblame.model.programs.script import Script, write_body
from torchblame.model.source import Source
from torchblame.target.capture.spelling import Speller, UnspellableError
from torchblame.target.origins import op_name

_INFIX = {
    operator.add: "+",
    operator.sub: "-",
    operator.mul: "*",
    operator.truediv: "/",
    operator.floordiv: "//",
    operator.mod: "%",
    operator.pow: "**",
    operator.matmul: "@",
    operator.lshift: "<<",
    operator.rshift: ">>",
    operator.and_: "&",
    operator.or_: "|",
    operator.xor: "^",
    operator.eq: "==",
    operator.ne: "!=",
    operator.lt: "<",
    operator.le: "<=",
    operator.gt: ">",
    operator.ge: ">=",
}
_PREFIX = {operator.neg: "-", operator.invert: "~", operator.pos: "+"}
_ENTERING = {"_enter_autocast": "torch.autocast", "_enter_inference_mode": "torch.inference_mode"}
_LEAVING = ("_exit_autocast", "_exit_inference_mode")


class Transcriber:
    def __init__(self, speller: Speller, sources: Mapping[str, tuple[Source, ...]]) -> None:
        self.speller, self.sources = speller, sources
        self.helpers: list[str] = []

    def steps(self, gm: Any, names: dict[Any, str], *, grad: bool | None) -> Iterator[Step]:
        """Yields a step for each op. `names` has the text for each placeholder, and gets that of the other nodes."""
        blocks: list[str] = []
        mode: list[str] = []
        for node in gm.graph.nodes:
            if not node.op.startswith("call") or node in names:
                continue
            op = op_name(node)
            if op == "_set_grad_enabled":
                mode = [] if node.args[0] == grad else ["torch.enable_grad()" if node.args[0] else "torch.no_grad()"]
            elif op in _ENTERING:
                blocks.append(f"{_ENTERING[op]}({', '.join(map(self.speller.value, node.args))})")
            elif op in _LEAVING:
                del blocks[-1:]
            elif op != "_log_api_usage_once":
                text = self._text(gm, node, names)
                names[node] = node.name
                uses = tuple(dict.fromkeys(names[each] for each in node.all_input_nodes if each in names))
                source, symbolic = self.sources.get(node.name, ()), symbolic_dimensions(node)
                yield Step(node.name, op, text, uses, (*blocks, *mode), source, symbolic)

    def _text(self, gm: Any, node: Any, names: dict[Any, str]) -> str:
        speller, target = self.speller, node.target
        if node.op == "call_module":
            raise UnspellableError(f"the module {target}")
        if isinstance(target, torch._ops.HigherOrderOperator):
            return self._higher_order(gm, node, names)
        if target in (operator.getitem, operator.setitem):
            item = f"{speller.value(node.args[0], names)}[{speller.index(node.args[1], names)}]"
            return item if target is operator.getitem else f"{item} = {speller.value(node.args[2], names)}"
        args = [speller.value(arg, names) for arg in node.args]
        if target is getattr and len(args) == 2:
            return f"{args[0]}.{node.args[1]}"
        if target in _INFIX:
            return f" {_INFIX[target]} ".join(f"({arg})" if arg.startswith("-") else arg for arg in args)
        if target in _PREFIX:
            return _PREFIX[target] + args[0]
        args += [f"{name}={speller.value(value, names)}" for name, value in node.kwargs.items()]
        if node.op == "call_method":
            return f"{args[0]}.{target}({', '.join(args[1:])})"
        return f"{speller.function(target)}({', '.join(args)})"

    def _higher_order(self, gm: Any, node: Any, names: dict[Any, str]) -> str:
        name = node.target.name()
        parts = [getattr(gm, arg.target) for arg in node.args if getattr(arg, "op", "") == "get_attr"]
        args = [self.speller.value(arg, names) for arg in node.args if getattr(arg, "op", "") != "get_attr"]
        if name == "cond":
            return f"torch.cond({args[0]}, {', '.join(map(self._function, parts))}, {args[1]})"
        if name == "tag_activation_checkpoint":
            self.speller.imports.add("torch.utils.checkpoint")
            args = [self._function(parts[0]), *args, "use_reentrant=False"]
            return f"torch.utils.checkpoint.checkpoint({', '.join(args)})"
        if name == "autograd_function_apply":
            forward, backward = map(self._function, parts)
            constant = ", ".join(f"outputs[{index}]" for index in node.kwargs.get("non_differentiable_idx", ()))
            title = f"Function{len(self.helpers)}"
            self.helpers.append(_FUNCTION.format(title=title, forward=forward, backward=backward, constant=constant))
            return f"{title}.apply({', '.join(args)})"
        raise UnspellableError(f"the higher-order op {name}")

    def _function(self, gm: Any) -> str:
        names = {node: str(node.name) for node in gm.graph.find_nodes(op="placeholder")}
        parameters = ", ".join(names.values())
        steps = list(self.steps(gm, names, grad=None))
        (returned,) = gm.graph.output_node().args
        title = f"part_{len(self.helpers)}"
        script = Script(lines=[f"def {title}({parameters}):"])
        outputs = returned if isinstance(returned, (tuple, list)) else [returned]
        write_body(script, steps, [self.speller.value(output, names) for output in outputs])
        self.helpers.append(script.text.rstrip())
        return title


_FUNCTION = """class {title}(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *args):
        outputs, saved = {forward}(*args)
        ctx.save_for_backward(*saved)
        ctx.mark_non_differentiable({constant})
        return tuple(outputs)

    @staticmethod
    def backward(ctx, *gradients):
        return {backward}(*gradients, *ctx.saved_tensors)"""


def symbolic_dimensions(node: Any) -> tuple[int, ...]:
    """Returns the dimensions that were traced as symbolic. The backend may have fixed them since, even wrongly."""
    value = node.meta.get("example_value")
    sizes = value.shape if isinstance(value, torch.Tensor) else [value]
    return tuple(dim for dim, n in enumerate(sizes) if isinstance(n, torch.SymInt) and not n.node._expr.is_number)
