"""The nodes of a graph as lines of Python, from which Dynamo traces the same graph again."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torchblame.model.programs.program import Step
from torchblame.model.programs.script import INDENT, Script, as_tuple, write_body
from torchblame.model.source import Source
from torchblame.target.capture.launches import launch_text
from torchblame.target.capture.spelling import Speller, UnspellableError
from torchblame.target.higher_order.launches import is_launch, launches_in
from torchblame.target.origins import Graph, op_name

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
_LOOPS = "torch._higher_order_ops"
_LEAVING = ("_exit_autocast", "_exit_inference_mode")


class Transcriber:
    def __init__(self, speller: Speller, graph: Graph) -> None:
        self.speller, self.graph = speller, graph
        self.helpers: list[str] = []
        self.helper_sources: dict[str, dict[int, tuple[Source, ...]]] = {}
        self._titles: dict[Any, str] = {}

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
                source, symbolic = self.graph.sources(node.meta), symbolic_dimensions(node)
                yield Step(node.name, op, text, uses, (*blocks, *mode), source, symbolic, launches_in(node))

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
        if is_launch(node):
            return launch_text(self.speller, node, names, self.helpers)
        parts = [getattr(gm, arg.target) for arg in node.all_input_nodes if arg.op == "get_attr"]
        if name == "flex_attention":
            return self._attention(node, parts, names)
        if name in ("scan", "map_impl", "associative_scan", "while_loop"):
            return self._loop(node, parts, names)
        args = [self.speller.value(arg, names) for arg in node.args if getattr(arg, "op", "") != "get_attr"]
        if name == "cond":
            return f"torch.cond({args[0]}, {', '.join(map(self._function, parts))}, {args[1]})"
        if name == "invoke_subgraph":
            return (
                f"{self._function(parts[0], decorator='@torch.compiler.nested_compile_region')}({', '.join(args[1:])})"
            )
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

    def _loop(self, node: Any, parts: Sequence[Any], names: dict[Any, str]) -> str:
        """Calls the public function, which takes what all iterations share by closure."""
        *given, shared = ([self.speller.value(each, names) for each in group] for group in node.args[len(parts) :])
        first, last, name = ", ".join(given[0]), ", ".join(given[-1]), node.target.name()
        if name == "while_loop":
            condition, body = self._function(parts[0], _single), self._function(parts[1])
            return f"torch.while_loop({_closed(condition, shared)}, {_closed(body, shared)}, [{first}])"
        self.speller.imports.add(_LOOPS)
        if name == "scan":
            count = len(given[0])
            body = self._function(parts[0], lambda results: f"{_listed(results[:count])}, {_listed(results[count:])}")
            return f"sum({_LOOPS}.scan({_closed(body, shared, lists=2)}, [{first}], [{last}]), [])"
        body = self._function(parts[0], _listed)
        if name == "map_impl":
            return f"{_LOOPS}.map({_closed(body, shared, lists=1)}, [{first}])"
        return f"{_LOOPS}.associative_scan({_closed(body, shared, lists=2)}, [{first}], 0)"

    def _attention(self, node: Any, parts: Sequence[Any], names: dict[Any, str]) -> str:
        """Calls the op itself, since the graph has the parts of a BlockMask and the scale as the op takes them."""

        def spelled(values: Sequence[Any]) -> list[str]:
            return [self.speller.value(each, names) for each in values]

        query, key, value, _, mask, scale, options, *shared = node.args
        score_mod, mask_mod = (
            _closed(self._function(part, _single), spelled(each)) for part, each in zip(parts, shared, strict=True)
        )
        block_mask = f"({', '.join([*spelled(mask[:-1]), mask_mod])})"
        args = [*spelled([query, key, value]), score_mod, block_mask, *spelled([scale, options])]
        self.speller.imports.add("torch.nn.attention.flex_attention")
        return f"torch.ops.higher_order.flex_attention({', '.join(args)})"

    def _function(self, gm: Any, returning: Callable[[Sequence[str]], str] = as_tuple, decorator: str = "") -> str:
        """Writes a body as a helper, once however often it is called, and returns its name."""
        if gm in self._titles:
            return self._titles[gm]
        names = {node: str(node.name) for node in gm.graph.find_nodes(op="placeholder")}
        parameters = ", ".join(names.values())
        steps = list(self.steps(gm, names, grad=None))
        (returned,) = gm.graph.output_node().args
        title = self._titles[gm] = f"part_{len(self.helpers)}"
        script = Script(lines=[*filter(None, [decorator]), f"def {title}({parameters}):"])
        outputs = returned if isinstance(returned, (tuple, list)) else [returned]
        results = [self.speller.value(output, names) for output in outputs]
        write_body(script, steps, results)
        script.lines[-1] = f"{INDENT}return {returning(results)}"
        self.helpers.append(script.text.rstrip())
        self.helper_sources[title] = {line - 1: source for line, source in script.sources.items()}
        return title


def _single(results: Sequence[str]) -> str:
    return results[0]


def _listed(results: Sequence[str]) -> str:
    return f"[{', '.join(results)}]"


def _closed(function: str, shared: Sequence[str], lists: int = 0) -> str:
    """Returns a function that calls this one with `shared` after its own arguments, which may come in some lists."""
    if not shared and not lists:
        return function
    own = [f"*_[{index}]" for index in range(lists)] or ["*_"]
    return f"lambda *_: {function}({', '.join([*own, *shared])})"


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
