"""Runs each probe that the driver sends to the held process, in place or in a fork that it keeps for that."""

import gc
import os
import signal
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from torchblame.debug_log import swallowed
from torchblame.model.decisions.plan import Plan
from torchblame.model.protocol.mail import End, Fork, GoOn, Mailbox, Probe, post
from torchblame.target.agent.exits import flush_streams
from torchblame.target.agent.reporting import Emit, appender, report_device, report_exception
from torchblame.target.errors import device
from torchblame.target.hosts import forking

RunProbe = Callable[[Probe, Emit], None]
"""Makes the held call under the probe's plan. It raises what the call raises."""


def can_fork() -> bool:
    """Whether probes may be forks. Their exit statuses would be lost on a program that ignores its children."""
    return signal.getsignal(signal.SIGCHLD) != signal.SIG_IGN and forking.obstacle_to_forking() is None


def serve(mailbox: Mailbox, run: RunProbe) -> Plan | None:
    """Runs probes until the job is let go. Returns the plan with which it is to go on, or None if it is to fail."""
    forks: dict[int, Mailbox] = {}
    try:
        while not isinstance(command := mailbox.receive(), (GoOn, End)):
            if isinstance(command, Probe):
                with suppress(FileNotFoundError):  # The driver has given up on it, and has removed its folder.
                    post(command.file(mailbox.name, "status"), b"%d" % _status_of(command, mailbox.name, run))
            elif isinstance(command, Fork):
                forks |= _forked(Mailbox(str(mailbox.folder), command.name), run)
            for pid in list(forks):
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    post(forks.pop(pid).status, b"%d" % os.waitstatus_to_exitcode(status))
    finally:
        for pid in forks:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    return command.plan if isinstance(command, GoOn) else None


def _forked(mailbox: Mailbox, run: RunProbe) -> dict[int, Mailbox]:
    """Starts a fork that serves this mailbox, and returns it under its id. Returns nothing if the system refuses."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # About other threads, which a probe has no use for.
            pid = forking.fork()
    except OSError:
        post(mailbox.status, b"")
        return {}
    if pid == 0:
        try:
            gc.freeze()  # The job's garbage may have finalisers that delete files.
            post(mailbox.pid, b"%d" % os.getpid())
            serve(mailbox, run)
        except Exception:
            swallowed("serving probes in a fork of the held job")
        finally:
            os._exit(1)
    return {pid: mailbox}


def _status_of(probe: Probe, server: str, run: RunProbe) -> int:
    emit = appender(probe.spec.events)
    with _output_to(probe.file(server, "output")):
        try:
            run(probe, emit)
            device.synchronize()
        except Exception as error:
            report_exception(emit, error)
            report_device(emit)
            return 1
    return 0


@contextmanager
def _output_to(path: Path) -> Iterator[None]:
    """Keeps what a probe prints out of the job's own output."""
    flush_streams()
    with ExitStack() as stack, path.open("wb") as file:
        for descriptor in (1, 2):
            stack.callback(os.close, own := os.dup(descriptor))
            stack.callback(os.dup2, own, descriptor)
            os.dup2(file.fileno(), descriptor)
        stack.callback(flush_streams)
        yield
