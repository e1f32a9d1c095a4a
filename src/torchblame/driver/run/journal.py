"""The record of finished probes. The search is deterministic, so replaying the record resumes it.

The file is JSON Lines: a header, and then one entry for each probe.
"""

import hashlib
import os
import threading
from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec import Struct

from torchblame.model.checks.options import CheckOptions
from torchblame.model.errors import UsageError
from torchblame.model.formats import refuse_newer
from torchblame.model.protocol.outcome import Outcome
from torchblame.model.protocol.probing import Request
from torchblame.model.workload import Workload

FORMAT = 1
_LARGEST_HASHED = 16 << 20


class Header(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    workload: Workload
    torch: str | None
    timeout: float | None
    checks: CheckOptions
    files: dict[str, str]
    """A digest of each file that the command line names."""


class _Entry(Struct, frozen=True, omit_defaults=True):
    request: Request
    outcome: Outcome
    files: dict[str, str] = {}
    """A digest of each of the user's files that this probe imported."""


def header_for(workload: Workload, torch: str | None, timeout: float | None, checks: CheckOptions) -> Header:
    named = (os.path.join(workload.cwd, word) for word in (workload.target, *workload.args))
    files = _digests(filter(os.path.isfile, named))
    return Header(workload=workload, torch=torch, timeout=timeout, checks=checks, files=files)


class Journal(dict[Request, Outcome]):
    """The outcome of each request so far. Only `add` writes one to the file."""

    def __init__(self, path: Path, outcomes: dict[Request, Outcome]) -> None:
        super().__init__(outcomes)
        self._path, self._lock = path, threading.Lock()

    @property
    def has_capture(self) -> bool:
        return any(outcome.capture for outcome in self.values())

    def add(self, request: Request, outcome: Outcome) -> None:
        line = msgspec.json.encode(_Entry(request, outcome, _digests(outcome.footprint.imported)))
        with self._lock, self._path.open("ab") as file:
            file.write(line + b"\n")
            self[request] = outcome


def start(path: Path, header: Header) -> Journal:
    path.write_bytes(msgspec.json.encode(header) + b"\n")
    return Journal(path, {})


def resume(path: Path, now: Header) -> Journal:
    """Opens the journal to go on with it. Raises UsageError if its probes could come out differently today."""
    if path.exists() and _is_cut_within_header(path):
        return start(path, now)
    header, entries, length = read(path)
    written = {path for entry in entries for path in entry.outcome.footprint.written}
    files = {**header.files, **{name: digest for entry in entries for name, digest in entry.files.items()}}
    current = _digests(files)
    changed = [name for name in files if current[name] != files[name] and os.path.abspath(name) not in written]
    if header.workload != now.workload:
        _refuse(f"the journal is of `{' '.join(header.workload.words)}`, run in {header.workload.cwd}")
    if header.torch != now.torch:
        _refuse(f"torch has changed from {header.torch} to {now.torch}")
    if header.timeout != now.timeout:
        _refuse("--timeout has changed")
    if header.checks != now.checks:
        _refuse("the options about what to check have changed")
    if changed:
        _refuse(f"{changed[0]} has changed")
    os.truncate(path, length)
    # A probe that was killed from outside deserves another try.
    return Journal(path, {entry.request: entry.outcome for entry in entries if entry.outcome.void is None})


def reopen(path: Path) -> tuple[Header, Journal]:
    """Opens the journal with every entry, void ones too, and does not check what may have changed since."""
    header, entries, length = read(path)
    os.truncate(path, length)
    return header, Journal(path, {entry.request: entry.outcome for entry in entries})


def read(path: Path) -> tuple[Header, list[_Entry], int]:
    """Returns the header, the whole entries, and their length in bytes. A kill can leave half a line at the end."""
    try:
        first, *lines = path.read_bytes().splitlines(keepends=True)
        refuse_newer(first, FORMAT, path, "Upgrade, or run without --resume.")
        header = msgspec.json.decode(first, type=Header)
    except FileNotFoundError:
        raise UsageError(f"there is nothing to resume: {path} does not exist. Run without --resume.") from None
    except (ValueError, msgspec.DecodeError):
        raise UsageError(f"cannot resume: {path} is damaged. Run without --resume to start again.") from None
    entries, length = [], len(first)
    for line in lines:
        try:
            entries.append(msgspec.json.decode(line if line.endswith(b"\n") else b"", type=_Entry))
        except msgspec.DecodeError:
            break
        length += len(line)
    return header, entries, length


def _is_cut_within_header(path: Path) -> bool:
    with path.open("rb") as file:
        first = file.readline()
    return not first.endswith(b"\n") and b'{"format":'.startswith(first[:10])


def _refuse(reason: str) -> None:
    raise UsageError(f"cannot resume: {reason}. Run without --resume to start again.")


def _digests(paths: Iterable[str]) -> dict[str, str]:
    return {path: _digest(Path(path)) for path in paths}


def _digest(path: Path) -> str:
    try:
        status = path.stat()
        if status.st_size > _LARGEST_HASHED:
            return f"{status.st_size} bytes at {status.st_mtime_ns}"
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError:
        return "missing"
