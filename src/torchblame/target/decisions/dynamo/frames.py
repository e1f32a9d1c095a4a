"""Dynamo tracing one function, and reusing the code that it made for one.

Off, for a function: it runs eagerly, whether it would have been a frame of its own or inlined. The functions that
it calls may still be compiled. Off, for guards: the function is traced anew at every call.
"""

from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from torchblame.model.decisions.decision import Decision, decision_id
from torchblame.model.decisions.kinds import Kind
from torchblame.model.source import Owner, Source, distinct, owner, pick_sources
from torchblame.target.decisions.dynamo.naming import definition, function_id, function_name, is_generated
from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.patching import Patch, patches, resolve, wrapped

_SWITCHED_OFF = "torchblame has switched this off"


@patches
def hook(board: Switchboard) -> Iterator[Patch]:
    skipped = resolve("torch._dynamo.types:ConvertFrameReturn")

    def compile_frame(original: Callable[..., Any], code: CodeType, *args: Any, **kwargs: Any) -> Any:
        if not board.steering or is_generated(code):
            return original(code, *args, **kwargs)
        if not board.decide(_decision(Kind.FUNCTION, code, "{}")):
            return skipped()
        result = original(code, *args, **kwargs)
        if result.guarded_code is not None and not board.decide(_decision(Kind.GUARDS, code, "missing guard in {}")):
            result.guarded_code.guard_manager.root.add_lambda_guard(lambda frame: False, [_SWITCHED_OFF], None)
        return result

    def check_inlineable(original: Callable[..., Any], function: Any, *args: Any, **kwargs: Any) -> Any:
        verdict = original(function, *args, **kwargs)
        code = function.get_code()
        is_theirs = owner(code.co_filename) in (Owner.USER, Owner.LIBRARY)
        if board.steering and is_theirs and not board.decide(_decision(Kind.FUNCTION, code, "{}", _call_site())):
            raise graph_break()
        return verdict

    yield wrapped("torch._dynamo.convert_frame:_compile", compile_frame, takes=("code",))
    inliner = "torch._dynamo.symbolic_convert:InliningInstructionTranslator"
    yield wrapped(f"{inliner}.check_inlineable", check_inlineable, takes=("func",))


def graph_break() -> Exception:
    error: Exception = resolve("torch._dynamo.exc:Unsupported")(_SWITCHED_OFF)
    return error


def _call_site() -> tuple[Source, ...]:
    """Returns the line that is being traced, since a fault in an inlined function often depends on its caller."""
    stack = resolve("torch._guards:TracingContext").extract_stack()
    return pick_sources((frame.filename, frame.lineno) for frame in reversed(stack))


def _decision(kind: Kind, code: CodeType, phrase: str, called_at: tuple[Source, ...] = ()) -> Decision:
    name = function_name(code)
    title = f"{name} (in torch)" if owner(code.co_filename) is Owner.TORCH else name
    source = distinct([*definition(code), *called_at])
    return Decision(kind, decision_id(kind, function_id(code)), phrase.format(title), source=source, graph=name)
