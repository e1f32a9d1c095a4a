"""Ends every process of a run when the run ends, even by SIGKILL.

Each process that a run starts has the run's mark in its environment. The reaper is a small process that waits for
the other end of its input to close, and then kills whatever has that mark. If the run has left the user's files
in an earlier state, it then puts them back.
"""

import fcntl
import os
import signal
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from torchblame.driver.run.files import recover
from torchblame.driver.run.folder import Folder
from torchblame.driver.run.processes.commands import is_plain, python_running

MARK_VARIABLE = "TORCHBLAME_RUN"


@contextmanager
def reaping(scratch: Path) -> Iterator[tuple[dict[str, str], Path]]:
    """Yields the mark, as variables to add to the environment of each process, and a plain path to `scratch`."""
    mark = uuid.uuid4().hex
    link = ""
    if not is_plain(scratch):
        temporary = tempfile.gettempdir()
        link = os.path.join(temporary if is_plain(Path(temporary)) else "/tmp", f"torchblame-{mark}")
    folder = Folder(scratch.parent.parent)
    is_in_folder = folder.scratch == scratch
    with ExitStack() as stack:
        locks = [stack.enter_context(folder.reaper_lock.open("a")).fileno()] if is_in_folder else []
        for lock in locks:  # The reaper alone holds it, for as long as it lives.
            fcntl.flock(lock, fcntl.LOCK_SH)
        reaper = subprocess.Popen(
            python_running(__name__, mark, link, str(folder.originals) if is_in_folder else ""),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            pass_fds=locks,
        )
    with reaper:
        if link:
            os.symlink(scratch, link)
        yield {MARK_VARIABLE: mark}, Path(link or scratch)


def main(mark: str, link: str, originals: str) -> None:
    """Waits for standard input to close, kills the marked processes, and puts the user's files back."""
    sys.stdin.buffer.read()
    with suppress(OSError):
        os.unlink(link)
    # A process may fork between being found and being killed, so go on until none is found.
    while marked := [process for process in psutil.process_iter() if _has_mark(process, mark)]:
        for process in marked:
            with suppress(psutil.Error, OSError):
                if os.getpgid(process.pid) == process.pid:
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()
        psutil.wait_procs(marked, timeout=0.05)
    if originals:
        recover(Path(originals), is_stale=False)


def _has_mark(process: psutil.Process, mark: str) -> bool:
    try:
        return process.environ().get(MARK_VARIABLE) == mark
    except (psutil.Error, OSError):
        return False
