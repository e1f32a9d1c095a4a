"""Sees the files that torch and safetensors write. They open them natively, where Python's audit hooks do not reach."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from torchblame.target.patching import UnavailableError, resolve, wrapped

NATIVE_WRITERS = {
    "torch.serialization": [("_open_zipfile_writer", 0, "name_or_buffer")],
    "torch.jit._script": [
        (f"{module}.{method}", 1, "f")
        for module in ("ScriptModule", "RecursiveScriptModule")
        for method in ("save", "_save_for_lite_interpreter")
    ],
    "torch.jit._serialization": [("save", 1, "f")],
    "torch.package.package_exporter": [("PackageExporter.__init__", 1, "f")],
    "torch.export.pt2_archive._package": [("PT2ArchiveWriter.__init__", 1, "archive_path_or_buffer")],
    **{f"safetensors{part}": [("serialize_file", 1, "filename")] for part in ("", ".torch", ".numpy")},
}
"""For each module: a function, and the position and name of the parameter that takes the file."""


@contextmanager
def watched_in(module: str, writing: Callable[[object], None]) -> Iterator[None]:
    """Calls `writing` with the path or buffer, before one of this module's native writers opens it."""

    def write(position: int, name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        writing(args[position] if position < len(args) else kwargs.get(name))
        return original(*args, **kwargs)

    with ExitStack() as stack:
        for function, position, name in NATIVE_WRITERS[module]:
            with suppress(UnavailableError, ValueError):  # A native function may have no signature.
                stack.enter_context(wrapped(f"{module}:{function}", partial(write, position, name)))
        yield


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Keeps Dynamo from tracing a function that may be called in the middle of compiled code, and what it calls."""
    with suppress(UnavailableError):
        frames = resolve("torch._C:_dynamo.eval_frame")
        never = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        frames.set_code_exec_strategy(function.__code__, never)
