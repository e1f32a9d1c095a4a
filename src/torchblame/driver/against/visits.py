"""Runs a script that needs only torch under some Python, and holds its ending against the fault's."""

import hashlib
import re
import signal
import uuid
from pathlib import Path

import msgspec
from msgspec import Struct

from torchblame.driver.run.processes.launcher import Launcher
from torchblame.model.against import Fares
from torchblame.model.failure import Ending, Failure
from torchblame.model.source import PACKAGE

_VISITOR = PACKAGE / "target" / "visitor.py"
_UNCOMPILED = {"TORCH_COMPILE_DISABLE": "1", "TORCHDYNAMO_DISABLE": "1"}
_PARTICULARS = re.compile(r"\S*/\S*|\d+")
_LONGEST = 200


class _Error(Struct):
    what: str
    message: str
    is_comparison: bool = False


class _Visit(Struct):
    errors: list[_Error]
    """From the outermost to the innermost. A signal and a timeout count as errors."""
    has_compiled: bool = False
    is_off: bool = False

    def __str__(self) -> str:
        return f"{self.errors[0].what}: {self.errors[0].message.strip()}".partition("\n")[0].rstrip(": ")[:_LONGEST]


def how_it_fares(launcher: Launcher, python: str, script: Path, failure: Failure, limit: float) -> tuple[Fares, str]:
    """`failure` is how the script fails here. Returns what there is to add, too."""
    visit = _visit(launcher, python, script, limit, {})
    if not visit.errors:
        if visit.is_off:
            return Fares.UNKNOWN, "torch.compile is switched off there, or its errors are suppressed"
        is_idle = not visit.has_compiled and "torch.compile" in script.read_text(encoding="utf-8").partition("\n")[2]
        return Fares.PASSES, "no graph was compiled" if is_idle else ""
    if visit.errors[0].what == Ending.TIMEOUT.value and failure.ending is not Ending.TIMEOUT:
        return Fares.UNKNOWN, visit.errors[0].message
    is_same = any(_is_like(error, failure) for error in visit.errors)
    # No switch turns export off, so a script that exports may fail in the same way again.
    if is_same and "torch.export" in script.read_text(encoding="utf-8"):
        return Fares.FAILS, ""
    if (plain := _visit(launcher, python, script, limit, _UNCOMPILED)).errors:
        return Fares.UNKNOWN, f"it fails even with torch.compile off ({plain})"
    return (Fares.FAILS, "") if is_same else (Fares.FAILS_OTHERWISE, str(visit))


def _visit(launcher: Launcher, python: str, script: Path, limit: float, variables: dict[str, str]) -> _Visit:
    answer, cache = launcher.scratch / f"{uuid.uuid4().hex}.json", hashlib.sha256(python.encode()).hexdigest()[:8]
    end = launcher.run_unwatched([python, str(_VISITOR), str(answer), str(script)], cache, variables, limit)
    if end.timed_out:
        return _Visit([_Error(Ending.TIMEOUT.value, f"it had not ended after {limit:.0f} s")])
    if end.device_fault:
        return _Visit([_Error(end.device_fault.what, end.device_fault.signature)])
    if end.status and end.status < 0:
        return _Visit([_Error(signal.Signals(-end.status).name, "")])
    if not answer.exists():
        return _Visit([_Error(f"exit status {end.status}", end.output.strip().rpartition("\n")[2])])
    return msgspec.json.decode(answer.read_bytes(), type=_Visit)


def _is_like(error: _Error, failure: Failure) -> bool:
    if failure.ending is Ending.WRONG or failure.is_comparison:
        return error.is_comparison
    if failure.ending is not Ending.EXCEPTION:
        return error.what == (Ending.TIMEOUT.value if failure.ending is Ending.TIMEOUT else failure.what)
    headline = _PARTICULARS.sub("#", failure.message.strip().partition("\n")[0])
    return error.what == failure.what and headline in _PARTICULARS.sub("#", error.message)
