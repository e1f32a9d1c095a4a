"""The Pythons that `--against` names. Each is checked before the job starts."""

import os
import shutil
import subprocess
from dataclasses import dataclass

import msgspec

from torchblame.model.errors import UsageError

_PATIENCE = 60
_QUESTION = """
import importlib.metadata, json
def version(name):
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return ""
print(json.dumps([version("torch"), version("torchblame")]))
"""


@dataclass(frozen=True)
class Environment:
    python: str
    torch: str
    has_torchblame: bool


def environment_of(name: str) -> Environment:
    """Takes a Python's path or command, or the folder of its environment."""
    found = shutil.which(os.path.join(name, "bin", "python") if os.path.isdir(name) else name)
    if found is None:
        raise UsageError(f"--against {name}: there is no such Python. Name one, such as other-env/bin/python.")
    python = os.path.abspath(found)  # A link is not followed, since its place decides which environment it is.
    try:
        command = [python, "-c", _QUESTION]
        answer = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE, check=True)
        torch, ours = msgspec.json.decode(answer.stdout.strip().rpartition(b"\n")[2], type=tuple[str, str])
    except (OSError, subprocess.SubprocessError, msgspec.DecodeError) as error:
        raise UsageError(f"--against {name}: that does not run as Python 3.8 or later.") from error
    if not torch:
        raise UsageError(f"--against {name}: torch is not installed for that Python.")
    return Environment(python, torch, bool(ours))
