"""Sees the files that torch.save writes. It opens them from C++, where Python's audit hooks do not reach."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from torchblame.compiler.patching import UnavailableError, resolve, wrapped


@contextmanager
def watched(wrote: Callable[[object], None], *, hidden_from_dynamo: Callable[..., Any]) -> Iterator[None]:
    """`hidden_from_dynamo` is a function that may be called in the middle of compiled code, and must not be traced."""

    def open_writer(original: Callable[..., Any], target: object, *args: Any, **kwargs: Any) -> Any:
        wrote(target)
        return original(target, *args, **kwargs)

    with ExitStack() as stack:
        with suppress(UnavailableError):
            frames = resolve("torch._C:_dynamo.eval_frame")
            never = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
            frames.set_code_exec_strategy(hidden_from_dynamo.__code__, never)
            stack.enter_context(wrapped("torch.serialization:_open_zipfile_writer", open_writer))
        yield
