"""Finds what would make a run pointless before the script is started."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from torchblame.debug_log import log
from torchblame.driver.run.processes.commands import python_running
from torchblame.model.decisions.settings import Setting
from torchblame.model.errors import UsageError
from torchblame.model.protocol.outcome import Outcome
from torchblame.model.versions import unsupported
from torchblame.model.workload import Form, Workload


def check_workload(workload: Workload) -> None:
    target = workload.target
    if workload.form is Form.SCRIPT:
        path = Path(workload.cwd, target)
        if not path.is_file() and not (path / "__main__.py").is_file():
            hint = f" To run it as a command, write `-- {target} ...`." if shutil.which(target) else ""
            raise UsageError(f"there is no script {target}.{hint}")
        if not os.access(path, os.R_OK):
            raise UsageError(f"the script {target} cannot be read.")
    elif workload.form is Form.MODULE:
        top = target.partition(".")[0]
        if not top.isidentifier() or not (PathFinder.find_spec(top, [workload.cwd]) or find_spec(top)):
            raise UsageError(f"there is no module {target}.")
    elif workload.form is Form.COMMAND and shutil.which(target) is None:
        raise UsageError(f"there is no command {target}.")


def torch_version() -> str:
    try:
        version = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        raise UsageError(
            f"torch is not installed for {sys.executable}. Install torchblame into the environment of your script."
        ) from None
    if problem := unsupported(version):
        raise UsageError(problem)
    return version


def check_settings(settings: Sequence[Setting]) -> None:
    """Raises UsageError if torch would refuse a setting. The check imports torch, so it runs in another process."""
    if settings:
        with tempfile.NamedTemporaryFile() as answer:
            command = python_running("torchblame.target.decisions.settings", answer.name, *map(str, settings))
            log.debug("The check of the settings: %s", subprocess.run(command, capture_output=True, check=False))
            if objection := answer.read():
                raise UsageError(objection.decode())


def check_first_run(first: Outcome) -> None:
    """Raises UsageError for an unsupported torch or a missing C++ compiler, which show only once the job has run."""
    if first.torch and (problem := unsupported(first.torch)):
        raise UsageError(problem)
    if first.failure and "InvalidCxxCompiler" in f"{first.failure.what} {first.failure.message}":
        raise UsageError("torch found no working C++ compiler, which Inductor needs. Install g++, or name one in CXX.")
