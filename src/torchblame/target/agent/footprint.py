"""Reports the files and sockets that the first run uses, which could collide if it ran twice at once."""

import os
import sys
from contextlib import ExitStack
from typing import Any

from torchblame.model.protocol.events import Connected, Imported, Listened, Read, SetEnvironment, Wrote
from torchblame.model.source import Owner, owner
from torchblame.target.agent import native_writes
from torchblame.target.agent.exits import at_exit
from torchblame.target.agent.imports import when_imported
from torchblame.target.agent.reporting import Emit

_WRITING = os.O_WRONLY | os.O_RDWR
_MOST_READ = 200


def watch(emit: Emit, lifetime: ExitStack) -> None:
    seen: set[str] = set()
    read: set[str] = set()
    home = os.path.join(os.getcwd(), "")

    def wrote(path: object) -> None:
        if isinstance(path, (str, bytes, os.PathLike)):
            name = os.path.abspath(os.fsdecode(path))
            if name not in seen:
                seen.add(name)
                emit(Wrote(name.encode(errors="replace").decode()))

    def opened(path: object) -> None:
        if isinstance(path, (str, os.PathLike)):
            name = os.path.abspath(os.fsdecode(path))
            is_data = name.startswith(home) and not name.endswith((".py", ".pyc")) and "-packages" not in name
            if is_data and name not in read and name.isprintable():
                read.add(name)
                emit(Read(name))

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            if args[2] & _WRITING:
                wrote(args[0])
            elif len(read) < _MOST_READ:
                opened(args[0])
        elif event == "os.rename":
            wrote(args[1])
        elif event == "sqlite3.connect":
            wrote(args[0])
        elif event == "socket.bind" and isinstance(args[1], tuple) and args[1][1]:
            emit(Listened(int(args[1][1])))
        elif event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple) and event not in seen:
            seen.add(event)
            emit(Connected())
        elif event == "os.putenv" and "torch" not in sys.modules:
            emit(SetEnvironment())

    sys.addaudithook(audit)
    when_imported("torch", lambda: native_writes.hide_from_dynamo(audit))
    when_imported("torch", lambda: lifetime.enter_context(native_writes.watched_in("torch.serialization", wrote)))
    at_exit(lambda: report_imports(emit))


def report_imports(emit: Emit) -> None:
    """Reports the user's own source files, so that resuming can tell when one has changed."""
    # Some modules make up any attribute that they are asked for.
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    own = {os.path.abspath(file) for file in files if isinstance(file, str) and owner(file) is Owner.USER}
    emit(Imported(tuple(sorted(file for file in own if os.path.isfile(file)))))
