"""Sees an error as it leaves Dynamo or a backward pass, before the program has unwound."""

import inspect
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

import torch

from torchblame.debug_log import swallowed
from torchblame.target.decisions.switchboard import is_dynamo_borrowed
from torchblame.target.patching import Patch, resolve, wrapped

_COMPILE = "torch._dynamo.convert_frame:_compile"


@dataclass(frozen=True)
class FailedFrame:
    """A call of a function that Dynamo could not compile. None of the function has run."""

    arguments: dict[str, Any]
    """The arguments of Dynamo's `_compile`."""

    @property
    def code(self) -> CodeType:
        code: CodeType = self.arguments["code"]
        return code

    def compile(self, **changes: Any) -> Any:
        keywords = self.arguments | changes
        return resolve(_COMPILE)(keywords.pop("code"), **keywords)

    def trace(self, has_switched: Callable[[], bool]) -> None:
        """Compiles it again and drops the result. Raises what the program would be given.

        Some switches work by breaking the graph, so once one has fired, `fullgraph=True` no longer holds.
        """
        try:
            self.compile()
        except Exception as error:
            if _is_graph_break(error) and self.arguments["one_graph"] and has_switched():
                FailedFrame(self.arguments | {"one_graph": False}).trace(has_switched)
            elif self.escapes(error):
                raise
            swallowed("tracing a held frame")

    def run(self) -> None:
        """Makes the call without Dynamo, with whatever effects it has."""
        code, values = self.code, self.arguments["locals"]
        names = inspect.getargs(code)
        positional = [values[name] for name in names.args[: code.co_argcount]]
        keywords = {name: values[name] for name in names.args[code.co_argcount :]}
        function = FunctionType(code, self.arguments["globals"], closure=self.arguments["closure"] or None)
        function(*positional, *values.get(names.varargs, ()), **keywords, **values.get(names.varkw, {}))

    def escapes(self, error: Exception) -> bool:
        """Whether Dynamo hands the error on to the program. Otherwise it runs the function eagerly."""
        is_strict = getattr(self.arguments.get("convert_frame_box"), "error_on_graph_break", False)
        is_never_soft = type(error).__name__ in ("UncapturedHigherOrderOpError", "ResumePrologueTracingError")
        if self.arguments["one_graph"] or is_strict or is_never_soft:
            return True
        return not _is_graph_break(error) and not torch._dynamo.config.suppress_errors


def _is_graph_break(error: Exception) -> bool:
    errors = resolve("torch._dynamo.exc")
    return isinstance(error, (errors.Unsupported, errors.UserError))


def is_about_earlier_compiles(error: Exception) -> bool:
    """Whether Dynamo refuses to compile once more. The cause then lies in what it did before, and not in this frame."""
    return type(error).__name__ in ("RecompileError", "FailOnRecompileLimitHit")


def is_captured_backward() -> bool:
    return bool(resolve("torch._dynamo.compiled_autograd").in_compiled_autograd_region)


def in_dynamo(is_cured: Callable[[Exception, FailedFrame], bool]) -> Patch:
    """Calls `is_cured` with each error that Dynamo is about to raise. If that is true, the frame is compiled anew."""

    def compile_frame(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except Exception as error:
            frame = FailedFrame(dict(inspect.signature(original).bind(*args, **kwargs).arguments))
            is_programs = not frame.arguments["export"] and not is_dynamo_borrowed()
            if not (is_programs and frame.escapes(error) and is_cured(error, frame)):
                raise
        return frame.compile(one_graph=False)

    return wrapped(_COMPILE, compile_frame, takes=("code", "globals", "locals"))


def in_backward(ended: Callable[[Exception | None], None]) -> Patch:
    """Calls `ended` at the end of each outermost backward pass, with its error if it raised one."""
    under_way = threading.Lock()

    def run_backward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if under_way.locked():
            return original(*args, **kwargs)
        try:
            with under_way:
                result = original(*args, **kwargs)
        except Exception as error:
            ended(error)
            raise
        ended(None)
        return result

    return wrapped("torch.autograd:_engine_run_backward", run_backward)
