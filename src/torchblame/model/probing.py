"""The seams between asking questions, running probes and showing progress."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from torchblame.model.outcome import Outcome
from torchblame.model.plan import Plan
from torchblame.model.program import Program


class Request(Struct, frozen=True, omit_defaults=True):
    plan: Plan
    attempt: int = 0
    """Tells repeats of one plan apart."""
    fresh: bool = False
    """Asks for the workload exactly as the user would start it, with no short cut."""
    replay: str = ""
    """A digest of the script that runs in place of the workload."""


class StoppedError(Exception):
    """No more probes can be run. The message says why."""


class Prober(Protocol):
    """Runs some workload. Equal requests get the same outcome, and run only once."""

    @property
    def width(self) -> int:
        """How many probes can run at once."""

    @property
    def count(self) -> int:
        """How many probes have run."""

    def run(self, requests: Sequence[Request]) -> list[Outcome]: ...

    def replaying(self, program: Program) -> "Prober":
        """A prober whose workload is this one call. Its probes count among those of this one."""


class Progress(Protocol):
    def question(self, text: str) -> None: ...

    def suspects(self, count: int) -> None: ...

    def probed(self, count: int) -> None: ...

    def tell(self, text: str) -> None: ...


class Silence:
    """Progress that goes nowhere."""

    def question(self, text: str) -> None:
        pass

    def suspects(self, count: int) -> None:
        pass

    def probed(self, count: int) -> None:
        pass

    def tell(self, text: str) -> None:
        pass
