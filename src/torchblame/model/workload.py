"""What the user asked to have run."""

import sys
from enum import Enum

from msgspec import Struct


class Form(str, Enum):
    SCRIPT = "script"
    MODULE = "module"
    COMMAND = "command"
    CALL = "call"
    """A function in the process that asked for the diagnosis. The target is its name."""


class Workload(Struct, frozen=True):
    form: Form
    target: str
    args: tuple[str, ...]
    cwd: str

    @property
    def argv(self) -> list[str]:
        """The command line that starts it."""
        start = {Form.SCRIPT: [sys.executable], Form.MODULE: [sys.executable, "-m"], Form.COMMAND: []}[self.form]
        return [*start, self.target, *self.args]

    @property
    def words(self) -> list[str]:
        """How it is written after a torchblame command."""
        start = {Form.MODULE: ["-m"], Form.COMMAND: ["--"]}.get(self.form, [])
        return [*start, self.target, *self.args]
