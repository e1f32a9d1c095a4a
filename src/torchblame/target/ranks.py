"""Reads ranks and their errors from torch's launchers and collectives. This imports no torch."""

import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any

from torchblame.target.patching import UnavailableError, wrapped

SPAWN = "torch.multiprocessing.spawn"
_COMMUNICATION = tuple(os.path.join("torch", *parts) for parts in (("distributed", ""), ("nn", "parallel", "")))
_LOST_PEER = re.compile(r"gloo|NCCL|Connection (closed|reset)|Broken pipe")
_LAUNCHERS_ERRORS = ("ChildFailedError", "ProcessExitedException", "ProcessRaisedException", "SignalException")

_spawned_as: list[int] = []


def rank_and_size() -> tuple[int, int] | None:
    """Returns this process's rank and world size, if it is one of several. The size is 0 until it is known."""
    group = getattr(getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None), "default_pg", None)
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if rank.isdigit() and size.isdigit():
        return (int(rank), int(size)) if int(size) > 1 else None
    if group is not None:
        return (group.rank(), group.size()) if group.size() > 1 else None
    return (_spawned_as[0], 0) if _spawned_as else None


@contextmanager
def watching_spawned(raised: Callable[[BaseException], None]) -> Iterator[None]:
    """Calls `raised` with a spawned rank's exception, of which torch.multiprocessing hands on only the text."""

    def run_rank(original: Callable[..., Any], fn: Callable[..., Any], i: int, *args: Any) -> Any:
        def watched(*given: Any) -> None:
            try:
                fn(*given)
            except Exception as error:
                raised(error)
                raise

        _spawned_as[:] = [i]
        return original(watched, i, *args)

    with ExitStack() as stack:
        with suppress(UnavailableError):
            stack.enter_context(wrapped(f"{SPAWN}:_wrap", run_rank, takes=("fn", "i")))
        yield


def ended_ranks(error: BaseException) -> dict[int, int]:
    """Returns the exit status of each rank that a launcher's exception names. It is negative for a signal."""
    launcher: Any = error
    if type(error).__name__ == "ChildFailedError":
        return {rank: failure.exitcode for rank, failure in launcher.failures.items()}
    return {launcher.error_index: launcher.exit_code} if type(error).__name__ == "ProcessExitedException" else {}


def is_secondhand(error: BaseException) -> bool:
    """Whether the exception may only be the result of another rank's exit."""
    if type(error).__name__ in _LAUNCHERS_ERRORS:
        return True
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return bool(frames and rank_and_size()) and (_communicates(frames[-1]) or bool(_LOST_PEER.search(repr(error))))


def is_waiting(frame: FrameType) -> bool:
    """Whether a thread with this innermost frame is held up by other ranks. DDP waits at the end of a backward."""
    return _communicates(frame) or frame.f_code.co_name == "_engine_run_backward"


def _communicates(frame: FrameType) -> bool:
    return any(folder in frame.f_code.co_filename for folder in _COMMUNICATION)
