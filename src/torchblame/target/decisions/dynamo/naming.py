"""Names for the functions that Dynamo traces."""

import inspect
import os
from contextlib import suppress
from types import CodeType
from typing import Any

from torchblame.model.decisions.decision import CAPTURED_BACKWARD
from torchblame.model.source import Owner, Source, live_frames, owner, pick_sources
from torchblame.target.capture.disguise import identity_of
from torchblame.target.patching import UnavailableError, resolve


def as_written(code: CodeType) -> CodeType:
    """Returns the function that one of Dynamo's resume functions continues, and any other code as it is."""
    made = resolve("torch._dynamo.resume_execution:ContinueExecutionCache").generated_code_metadata
    while code in made:
        code = made[code].code
    return code


def is_generated(code: CodeType) -> bool:
    return code.co_filename.startswith("<eval_with_key>")


def function_name(code: CodeType) -> str:
    code = as_written(code)
    if identity := identity_of(code):
        return identity.name
    if is_generated(code) and resolve("torch._dynamo.compiled_autograd").in_compiled_autograd_region:
        return CAPTURED_BACKWARD
    return str(getattr(code, "co_qualname", code.co_name)).rpartition("<locals>.")[2]


def graph_name(code: CodeType) -> str:
    """Returns a name for the graph being traced. A decorator's `wrapper` goes by the module it wraps or is given."""
    name = function_name(code)
    if "<locals>" in getattr(as_written(code), "co_qualname", "") and "." not in name:
        with suppress(AttributeError, UnavailableError):
            tracer = resolve("torch._dynamo.symbolic_convert:InstructionTranslator").current_tx()
            name = _module_behind(as_written(code), tracer.f_locals) or name
    return name + ("" if as_written(code) is code else ", resumed after a graph break")


def _module_behind(code: CodeType, values: dict[str, Any]) -> str | None:
    """Returns the class name of the module that is `self`, or else that a library's wrapper passes its call on to."""
    candidates = [values.get("self")]
    if (rest := inspect.getargs(code).varargs) and owner(code.co_filename) is not Owner.USER:
        candidates += [*values.get(rest, ())[:1], *map(values.get, code.co_freevars)]
    objects = (each.__self__ if inspect.ismethod(each) else each for each in candidates)
    return next((type(each).__name__ for each in objects if isinstance(each, resolve("torch.nn:Module"))), None)


def function_id(code: CodeType) -> str:
    code = as_written(code)
    if identity := identity_of(code):
        return identity.function
    # FX numbers its files with a counter, which moves with the plan.
    file = "<fx>" if is_generated(code) else os.path.basename(code.co_filename)
    return f"{code.co_name}@{file}:{code.co_firstlineno}"


def definition(code: CodeType) -> tuple[Source, ...]:
    """Returns where a function is defined, and if that is not in the user's files, where the user called it."""
    code = as_written(code)
    return pick_sources([(code.co_filename, code.co_firstlineno), *live_frames()])
