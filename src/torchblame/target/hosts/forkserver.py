"""A process that has torch imported and warm, and forks once for each probe.

For each probe it is sent three descriptors: a socket, on which it reads a job and reports a process id and then an
exit status, and the script's input and output.
"""

import atexit
import importlib
import os
import runpy
import signal
import socket
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import msgspec

from torchblame.debug_log import swallowed, writing_to
from torchblame.model.protocol.places import Places
from torchblame.model.protocol.spec import READY, Job
from torchblame.model.workload import Form, Workload
from torchblame.target.agent.exits import flush_streams
from torchblame.target.agent.imports import freeze, uncollected
from torchblame.target.agent.start import enter
from torchblame.target.hosts.warmup import warm_up

_USED_BY_MOST_PROBES = ("torchblame.target.agent.comparing", "torchblame.target.crossref")


def main(descriptor: str, places: str, log_path: str) -> None:
    with uncollected(), writing_to(log_path):
        resume = warm_up(msgspec.json.decode(places, type=Places))
        for module in _USED_BY_MOST_PROBES:
            importlib.import_module(module)
        freeze()  # Or else each child's collector would touch, and so copy, every page.
    for finaliser in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finaliser.atexit = False  # Or else each child would take torch's libraries apart as it ends.
    with writing_to(log_path):
        serve(socket.socket(fileno=int(descriptor)), resume, _start)


def serve(control: socket.socket, resume: Callable[[], None], start: Callable[[Workload], None]) -> None:
    """Forks a child for each request. The child calls `resume` before the plan is read, and then `start`."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    control.sendall(READY)
    while (received := socket.recv_fds(control, 1, 3))[0]:
        channel, *streams = received[1]
        if os.fork() == 0:
            control.close()
            _monitor(socket.socket(fileno=channel), streams, lambda job: _become(job, resume, start))
        for descriptor in received[1]:
            os.close(descriptor)


def _monitor(channel: socket.socket, streams: list[int], become: Callable[[Job], None]) -> NoReturn:
    """Forks the probe, and reports its id and exit status. Only a parent can learn that, so each probe has its own."""
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        with channel.makefile("rb") as lines:
            job = msgspec.json.decode(lines.readline(), type=Job)
        pid = os.fork()
        if pid == 0:
            os.setsid()
            channel.sendall(b"%d\n" % os.getpid())
            channel.close()
            for target, stream in enumerate([*streams, streams[-1]]):
                os.dup2(stream, target)
        for stream in streams:
            os.close(stream)
        if pid == 0:
            become(job)
        threading.Thread(target=_end_when_abandoned, args=(channel, pid), daemon=True).start()
        channel.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    except Exception:
        swallowed("running a forked probe")
    finally:
        os._exit(125)


def _end_when_abandoned(channel: socket.socket, pid: int) -> None:
    """Kills the probe once the driver hangs up. The reaper goes by start-up environment, so it may miss a fork."""
    with suppress(OSError):
        channel.recv(1)
    with suppress(OSError):
        os.killpg(pid, signal.SIGKILL)


def _become(job: Job, resume: Callable[[], None], start: Callable[[Workload], None]) -> NoReturn:
    """Does what `python SCRIPT` would do, except for the slow tearing down of modules at the end."""
    os.chdir(job.workload.cwd)
    os.environb.clear()
    os.environb.update(job.environment)
    resume()
    enter()
    status = _status_of(lambda: start(job.workload))
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    flush_streams()
    os._exit(status)


def _start(workload: Workload) -> None:
    sys.argv = [workload.target, *workload.args]
    if workload.form is Form.MODULE:
        sys.path.insert(0, workload.cwd)
        runpy.run_module(workload.target, run_name="__main__", alter_sys=True)
    else:
        _run_script(workload.target)


def _status_of(run: Callable[[], None]) -> int:
    try:
        run()
    except SystemExit as end:
        if end.code is None or isinstance(end.code, int):
            return (end.code or 0) & 0xFF
        print(end.code, file=sys.stderr)
        return 1
    except BaseException as error:
        sys.last_value = error
        sys.excepthook(type(error), error, error.__traceback__)
        return 1
    return 0


def _run_script(script: str) -> None:
    """Runs a file as `__main__`. runpy gives it a relative `__file__`, and drops its module before its threads end."""
    path = os.path.join(os.getcwd(), script)
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    module = sys.modules["__main__"] = type(sys)("__main__")
    module.__file__ = path
    with open(path, "rb") as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    exec(code, vars(module))
