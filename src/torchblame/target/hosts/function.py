"""A function in the user's own process as a workload. Whatever a probe does to torch, it does in another process.

Where the process can be forked, probes are copies of it, and so have all its patches. Elsewhere the call is pickled.
"""

import atexit
import os
import random
import signal
import socket
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch

from torchblame.debug_log import swallowed
from torchblame.model.errors import UsageError
from torchblame.model.protocol.places import CACHE_VARIABLE, Places
from torchblame.model.source import live_frames
from torchblame.target.agent.imports import freeze, uncollected
from torchblame.target.capture.setups import setup_of
from torchblame.target.compare.copies.trees import named_leaves
from torchblame.target.hosts import pickling
from torchblame.target.hosts.forking import unshare_tensors
from torchblame.target.hosts.forkserver import serve
from torchblame.target.hosts.warmup import warm_up_copy

_unflushed: list[object] = []
"""Keeps the user's streams alive in the fork, where freeing them would write their buffers a second time."""


@dataclass(frozen=True)
class FunctionCall:
    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] | None = None
    """None for a check, which compiles for itself and returns whether all is well."""
    is_check: bool = True
    """If false, what such a function returns does not count."""

    @property
    def name(self) -> str:
        function = getattr(self.function, "_orig_mod", self.function)
        return str(getattr(function, "__qualname__", type(function).__name__)).rpartition("<locals>.")[2]

    @property
    def needs_compiling(self) -> bool:
        return self.kwargs is not None and not pickling.is_compiled(self.function)

    def make(self) -> None:
        # The plan comes into force at this call, and the function may have been through it long ago.
        torch.compile(len)
        if self.kwargs is None:
            answer = self.function()
            sys.exit(0 if answer is None or not self.is_check or answer else f"{self.name} returned {answer!r}")
        result = (torch.compile(self.function) if self.needs_compiling else self.function)(*self.args, **self.kwargs)
        tracked = [leaf for _, leaf in named_leaves(result) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
        draws = torch.Generator().manual_seed(0)
        if tracked:
            torch.autograd.backward(tracked, [torch.randn(each.shape, generator=draws).to(each) for each in tracked])

    def as_script(self, scratch: Path) -> Path:
        stored, script = scratch / "call.pickle", scratch / "call.py"
        try:
            pickling.store(self, stored)
        except Exception as error:
            raise UsageError(
                f"{self.name} or its arguments cannot be sent to another process: {error}. "
                "Put the call into a script, and use `torchblame run`."
            ) from error
        lines = ["import sys", f"sys.path[:] = {[os.path.abspath(entry) for entry in sys.path]!r}"]
        lines += [statement.text for statement in setup_of(tuple(live_frames()), set())]
        lines += [f"from {pickling.__name__} import restored", f"restored({str(stored)!r}).make()"]
        script.write_text("\n".join(lines) + "\n", encoding="utf-8")
        return script


def copy_this_process(call: FunctionCall, places: Places) -> tuple[socket.socket, Callable[[], None]]:
    """Forks a server of probes that make the call. Returns its control socket, and a function that ends it."""
    ours, theirs = socket.socketpair()
    random_state = random.getstate()  # Python seeds it anew in every fork.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # About other threads, which the copy has no use for.
        pid = os.fork()
    if pid == 0:
        ours.close()
        _serve(call, places, theirs, lambda: random.setstate(random_state))
    theirs.close()

    def end() -> None:
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)

    return ours, end


def _serve(call: FunctionCall, places: Places, control: socket.socket, resume: Callable[[], None]) -> NoReturn:
    try:
        with uncollected():
            freeze()  # The user's garbage may have finalisers that delete files.
            _detach()
            unshare_tensors()
            os.environ[CACHE_VARIABLE] = places.kernels
            warm_up_copy(places)
            freeze()
        serve(control, resume, lambda workload: call.make())
    except Exception:
        swallowed("serving probes from a fork of the program")
    finally:
        os._exit(0)


def _detach() -> None:
    """Drops the terminal, the notebook's streams and the exit handlers."""
    os.setsid()
    atexit._clear()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    vars(sys).pop("last_value", None)
    sys.excepthook = sys.__excepthook__
    _unflushed.extend([sys.stdin, sys.stdout, sys.stderr])
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in range(3):
        os.dup2(nowhere, descriptor)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = sys.stderr = open(1, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
