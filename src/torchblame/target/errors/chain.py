"""The errors that one error wraps, and the frames that they passed through."""

import traceback
from collections.abc import Iterator
from types import FrameType

from torchblame.debug_log import swallowed
from torchblame.model.source import Owner, owner
from torchblame.target.errors.workers import from_worker


def is_a(value: object, *names: str) -> bool:
    """Whether it is of a class with one of these names. This module is loaded before torch is."""
    return any(kind.__name__ in names for kind in type(value).__mro__)


def chain_of(error: BaseException) -> list[BaseException]:
    """Returns the error, and then each one that torch caught and raised again in another form."""
    chain = [error]
    while (inner := _wrapped_by(chain[-1])) is not None and not any(inner is each for each in chain):
        chain.append(inner)
    return chain


def _wrapped_by(error: BaseException) -> BaseException | None:
    if isinstance(inner := getattr(error, "inner_exception", None), BaseException):
        return inner
    if (remote := from_worker(error)) is not None:
        return remote
    if is_a(error, "CppCompileError"):  # It holds the compiler's output, and what it wraps only the exit status.
        return None
    if not type(error).__module__.startswith("torch."):  # Dynamo wraps an op's error in a plain RuntimeError.
        last = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)][-1:]
        return error.__cause__ if last == ["run_node"] else None
    # The program may have called torch while it was handling an error of its own.
    caught = error.__context__.__traceback__ if error.__context__ else None
    is_torchs = caught is not None and owner(caught.tb_frame.f_code.co_filename) is Owner.TORCH
    return error.__cause__ or (error.__context__ if is_torchs else None)


def frames_of(error: BaseException) -> Iterator[tuple[FrameType, int]]:
    """Yields the frames and line numbers of the whole chain, from where the innermost error was raised outwards."""
    for each in reversed(chain_of(error)):
        yield from reversed(list(traceback.walk_tb(each.__traceback__)))


def torchs_frames(error: BaseException) -> Iterator[FrameType]:
    return (frame for frame, _ in frames_of(error) if owner(frame.f_code.co_filename) is Owner.TORCH)


def text_of(error: BaseException) -> str:
    try:
        return str(error).strip().encode(errors="replace").decode()  # A file name may hold what UTF-8 cannot.
    except Exception:
        swallowed("reading an error's message")
        return ""
