"""One dimension of one input, or one Python number, being symbolic; and two dimensions sharing a symbol.

Off, for a shape: it is a constant, and each new value recompiles. Off, for duck sizing: the dimension gets a symbol
of its own, although it is equal to another at the first call.
"""

from collections.abc import Callable, Iterator
from typing import Any

from torchblame.model.decisions.decision import Decision, decision_id
from torchblame.model.decisions.kinds import Kind
from torchblame.model.source import live_frames, pick_sources
from torchblame.target.decisions.dynamo.naming import function_id, function_name
from torchblame.target.decisions.dynamo.traits import readable
from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.patching import Patch, patches, resolve, wrapped

_BUILDER = "torch._dynamo.variables.builder"


@patches
def hook(board: Switchboard) -> Iterator[Patch]:
    policy = resolve("torch.fx.experimental.symbolic_shapes:DimDynamic")
    constant = resolve("torch._dynamo.variables:ConstantVariable")
    guards = resolve("torch._dynamo.guards:GuardBuilder")

    def choose(original: Callable[..., Any], tensor: Any, tx: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
        context = original(tensor, tx, source, *args, **kwargs)
        if not board.steering:
            return context
        for dim, size in enumerate(tensor.shape):
            # Sizes of 0 and 1 are constants whatever the policy.
            if context.dynamic_sizes[dim] not in (policy.DUCK, policy.DYNAMIC) or type(size) is not int or size < 2:
                continue
            what = f"{readable(source)}.size({dim})"
            if not board.decide(_decision(Kind.SHAPE, tx, what, f"symbolic {what}")):
                context.dynamic_sizes[dim], context.dynamic_strides[dim] = policy.STATIC, policy.INFER_STRIDE
                context.constraint_sizes[dim] = context.constraint_strides[dim] = None
            elif context.dynamic_sizes[dim] is policy.DUCK and resolve("torch.fx.experimental._config").use_duck_shape:
                first = vars(tx.output).setdefault("torchblame_first_of_size", {}).setdefault(size, what)
                name = f"duck sizing of {what} and {first}"
                detail = f"they share a symbol only because both were {size} in this call"
                if first != what and not board.decide(_decision(Kind.DUCK_SIZING, tx, what, name, detail)):
                    context.dynamic_sizes[dim] = policy.DYNAMIC
        return context

    def wrap_number(original: Callable[..., Any], builder: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        if not board.steering:
            return original(builder, value, *args, **kwargs)
        what = readable(builder.source)
        decision = _decision(Kind.SHAPE, builder.tx, what, f"symbolic Python {type(value).__name__} {what}")
        if not board.allows(Kind.SHAPE, [decision.id]):
            builder.install_guards(guards.CONSTANT_MATCH)
            return constant.create(value=value, source=builder.source)
        variable = original(builder, value, *args, **kwargs)
        if not isinstance(variable, constant):
            board.meet(decision)
        return variable

    yield wrapped(f"{_BUILDER}:_automatic_dynamic", choose, takes=("e", "tx", "source"))
    yield wrapped(f"{_BUILDER}:VariableBuilder.wrap_symint", wrap_number, takes=("self", "value"))
    yield wrapped(f"{_BUILDER}:VariableBuilder.wrap_symfloat", wrap_number, takes=("self", "value"))


def _decision(kind: Kind, tx: Any, what: str, name: str, detail: str = "") -> Decision:
    """Returns a decision placed at the call that is being compiled, since that is where the shape came from."""
    code = tx.output.root_tx.f_code
    id = decision_id(kind, function_id(code), what)
    return Decision(kind, id, name, source=pick_sources(live_frames()), graph=function_name(code), detail=detail)
