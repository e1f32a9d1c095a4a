"""The seams between asking questions, running probes and showing progress."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from torchblame.model.outcome import Outcome
from torchblame.model.plan import Plan
from torchblame.model.program import Disguise


class Request(Struct, frozen=True, omit_defaults=True):
    plan: Plan
    attempt: int = 0
    """Tells repeats of one plan apart."""
    fresh: bool = False
    """Asks for the workload exactly as the user would start it, with no short cut."""
    variant: str = ""
    """A digest of what is changed about the workload."""


class Variant(Struct, frozen=True):
    script: str = ""
    """Text to run in place of the workload."""
    name: str = "replay.py"
    disguise: Disguise | None = None
    beside: tuple[tuple[str, str], ...] = ()
    """Files that the script finds next to it: the name of each there, and its real path."""
    prelude: str = ""
    """Code that runs first, as if the workload imported it at its top."""
    devices: tuple[str, ...] = ()
    timeout: float | None = None


class StoppedError(Exception):
    """No more probes can be run. The message says why."""


class OnlyTheWorkloadError(Exception):
    """This prober runs no variants."""


class Prober(Protocol):
    """Runs some workload. Equal requests get the same outcome, and run only once."""

    @property
    def width(self) -> int:
        """How many probes can run at once."""

    @property
    def count(self) -> int:
        """How many probes have run."""

    def run(self, requests: Sequence[Request]) -> list[Outcome]: ...

    @property
    def seconds_left(self) -> float:
        """Of the user's budget."""

    @property
    def tensors(self) -> tuple[str, ...]:
        """The files that hold the tensors of the captured call."""

    def name_of(self, variant: Variant) -> str:
        """What a request calls this variant of the workload."""

    def width_of(self, variant: Variant) -> int: ...

    def stand_by(self) -> None:
        """A hint that a fresh run of the workload will be asked for."""

    def expect(self, plan: Plan) -> None:
        """A hint that this will be its plan."""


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
