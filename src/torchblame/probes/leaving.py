"""Inside the script's process: last words, which are said even if the script ends with `os._exit`."""

import atexit
import os
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn


def at_exit(action: Callable[[], object]) -> None:
    process, leave = os.getpid(), os._exit

    def act_and_leave(status: int) -> NoReturn:
        if os.getpid() == process:  # A forked worker would repeat its parent's.
            with suppress(Exception):
                action()
        leave(status)

    def act() -> None:
        nonlocal process
        process = 0
        action()

    atexit.register(act)
    os._exit = act_and_leave
