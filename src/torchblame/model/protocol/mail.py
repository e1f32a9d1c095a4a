"""How the driver and a held process talk: through small files, which also reach a rank on another machine."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec import Struct

from torchblame.model.decisions.plan import Plan
from torchblame.model.protocol.held import HeldProbe
from torchblame.model.protocol.spec import ProbeSpec

TICK = 0.003


class Probe(Struct, frozen=True, tag=True):
    spec: ProbeSpec
    subject: HeldProbe

    def file(self, server: str, what: str) -> Path:
        """Where the process of this name leaves the probe's `output` and its `status`."""
        return Path(self.spec.events).with_name(f"{server}.{what}")


class Fork(Struct, frozen=True, tag=True):
    """Makes a copy of the held process, which serves probes under this name."""

    name: str


class GoOn(Struct, frozen=True, tag=True):
    plan: Plan


class End(Struct, frozen=True, tag=True):
    """The job fails as it would have: an error is raised, and a wrong result ends the process."""


Command = Probe | Fork | GoOn | End


def post(path: Path, content: bytes) -> None:
    """Writes a file that appears whole or not at all."""
    draft = path.with_name(f"draft-{path.name}")
    draft.write_bytes(content)
    draft.replace(path)


class Mailbox:
    """The commands for one process that serves probes, in order. Each side has its own object."""

    def __init__(self, folder: str, name: str) -> None:
        self.folder, self.name, self._count = Path(folder), name, 0
        self.pid, self.status = (self.folder / f"{name}.{what}" for what in ("pid", "status"))
        """For a fork: its id, and once it has ended its exit status. That is empty if it could not be made."""
        self._presence = self.folder / f"{name}.presence"

    def send(self, command: Command) -> None:
        post(self._next, msgspec.json.encode(command))
        self._count += 1

    def receive(self) -> Command | None:
        """Waits a moment for the next command. If the driver has gone, and its folder too, that is the end."""
        if not self._next.exists():
            time.sleep(TICK)
            return None if self.folder.exists() else End()
        command: Command = msgspec.json.decode(self._next.read_bytes(), type=Command)
        self._count += 1
        return command

    @contextmanager
    def attended(self) -> Iterator[None]:
        """Shows that this process is there, by a lock that ends with it and that its forks do not inherit."""
        with self._presence.open("w") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            yield

    def is_attended(self) -> bool:
        with self._presence.open("w") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                return True
        return False

    @property
    def _next(self) -> Path:
        return self.folder / f"{self.name}.{self._count}.json"
