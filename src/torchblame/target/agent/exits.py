"""Exit handlers that run even if the script ends with `os._exit`, and an exit that runs none of the script's."""

import atexit
import os
import sys
from collections.abc import Callable
from typing import NoReturn

from torchblame.debug_log import swallowing


def at_exit(action: Callable[[], object]) -> None:
    process, leave = os.getpid(), os._exit

    def act_and_leave(status: int) -> NoReturn:
        if os.getpid() == process:  # A forked worker would repeat its parent's.
            with swallowing("reporting at exit"):
                action()
        leave(status)

    def act() -> None:
        nonlocal process
        process = 0
        action()

    atexit.register(act)
    os._exit = act_and_leave


def leave_at_once(status: int) -> NoReturn:
    """Ends the process. An exception could be caught, and exit handlers might save a corrupted checkpoint."""
    vars(sys).pop("last_value", None)
    flush_streams()
    os._exit(status)


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with swallowing("flushing a stream"):
            stream.flush()
