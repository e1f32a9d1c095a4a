"""Dynamo's own handling of a function that is given to torch: a region, a checkpoint or an autograd.Function.

Off, for a region or a checkpoint: the function is traced in line like any other. Off, for an autograd.Function: it
goes into the graph as one call, and Dynamo traces nothing in it. Neither breaks the graph, which would cure much else.
"""

from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

import torch

from torchblame.model.decisions.decision import Decision, decision_id
from torchblame.model.decisions.kinds import Kind
from torchblame.model.source import distinct, pick_sources
from torchblame.target.decisions.dynamo.naming import function_id, function_name
from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.higher_order.bodies import def_line
from torchblame.target.patching import Patch, UnavailableError, patches, resolve, wrapped

_VARIABLES = "torch._dynamo.variables"


@patches
def hook(board: Switchboard) -> Iterator[Patch]:
    def is_on(name: str, op: str, codes: Sequence[CodeType]) -> bool:
        return not (board.steering and codes) or board.decide(_decision(name, op, codes))

    def region(original: Callable[..., Any], variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        codes = _code_of(args[0])
        if is_on(f"nested_compile_region {''.join(map(function_name, codes))}", "invoke_subgraph", codes):
            return original(variable, tx, args, kwargs)
        return args[0].call_function(tx, list(args[1:]), kwargs)

    def checkpoint(original: Callable[..., Any], variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        codes = _code_of(args[0])
        if is_on(f"checkpoint of {''.join(map(function_name, codes))}", "tag_activation_checkpoint", codes):
            return original(variable, tx, args, kwargs)
        return args[0].call_function(tx, list(args[1:]), variable.value.divide_kwargs(kwargs)[1])

    def apply(original: Callable[..., Any], variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        function = variable.fn_cls
        codes = [each.__code__ for each in (function.backward, function.forward) if hasattr(each, "__code__")]
        if is_on(f"autograd.Function {function.__name__}", "autograd_function_apply", codes):
            return original(variable, tx, args, kwargs)
        given = resolve("torch._dynamo.utils:proxy_args_kwargs")(args, kwargs)
        whole = resolve(f"{_VARIABLES}.misc:produce_trampoline_autograd_apply")(function)
        return resolve(f"{_VARIABLES}.builder:wrap_fx_proxy")(
            tx, tx.output.create_proxy("call_function", whole, *given)
        )

    try:
        regions = resolve(f"{_VARIABLES}.invoke_subgraph").__name__
    except UnavailableError:  # In torch 2.11.
        regions = f"{_VARIABLES}.higher_order_ops"
    yield wrapped(f"{regions}:InvokeSubgraphHigherOrderVariable._call_function", region)
    yield wrapped(f"{_VARIABLES}.higher_order_ops:CheckpointHigherOrderVariable._call_function", checkpoint)
    yield wrapped(f"{_VARIABLES}.misc:AutogradFunctionVariable.call_apply", apply, takes=("self", "tx"))


def _code_of(variable: Any) -> list[CodeType]:
    """Returns the code of the function or module that one of Dynamo's variables stands for, if it has any."""
    if hasattr(variable := variable.realize(), "get_code"):
        return [variable.get_code()]
    called = getattr(variable, "value", None)
    return [called.forward.__code__] if isinstance(called, torch.nn.Module) else []


def _decision(name: str, op: str, codes: Sequence[CodeType]) -> Decision:
    """Returns the decision about all calls of a function. Its lines are its definitions, and then its first call."""
    stack = resolve("torch._guards:TracingContext").extract_stack()
    called_at = pick_sources((frame.filename, frame.lineno) for frame in reversed(stack))
    defined = [source for code in codes for source in pick_sources([(code.co_filename, def_line(code))])]
    id = decision_id(Kind.HIGHER_ORDER_OP, function_id(codes[-1]), op)
    return Decision(Kind.HIGHER_ORDER_OP, id, name, (op,), distinct([*defined, *called_at]))
