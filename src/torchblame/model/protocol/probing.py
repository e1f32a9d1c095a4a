"""The seams between asking questions, running probes and showing progress."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from torchblame.model.decisions.plan import Plan
from torchblame.model.programs.program import Disguise
from torchblame.model.protocol.held import HeldProbe
from torchblame.model.protocol.outcome import Outcome

HELD = "held-"
"""Opens the name of a variant that is a held call."""


class Request(Struct, frozen=True, omit_defaults=True):
    plan: Plan
    attempt: int = 0
    """Tells repeats of one plan apart."""
    fresh: bool = False
    """Asks for the workload exactly as the user would start it, with no short cut."""
    variant: str = ""
    """A digest of what is changed about the workload."""

    @property
    def is_in_held_job(self) -> bool:
        return self.variant.startswith(HELD)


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
    is_the_job: bool = False
    """Whether the script is the user's own, cut down."""
    imports_users_code: bool = False


class StoppedError(Exception):
    """No more probes can be run. The message says why."""


class RefusedError(StoppedError):
    """Another start of the job could harm the user's files, and they have not allowed it."""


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

    def run(self, requests: Sequence[Request], *, hold: bool = False) -> list[Outcome]:
        """Returns their outcomes. With `hold`, the job may stop at the first call that goes wrong, and wait."""

    @property
    def seconds_left(self) -> float:
        """Of the user's budget."""

    @property
    def tensors(self) -> tuple[str, ...]:
        """The files that hold the tensors of the captured call."""

    def name_of(self, variant: Variant | HeldProbe) -> str:
        """Returns what a request calls this variant of the workload."""

    def width_of(self, variant: Variant | HeldProbe) -> int: ...

    def release(self, *, hold: bool = False) -> Outcome | None:
        """Lets a job that is held fail as it would have. Returns how it ended, if it did so by itself.

        With `hold`, a job that outlives its error may stop at a later failure.
        """

    def stand_by(self) -> None:
        """Prepares for a fresh run of the workload, which will probably be asked for."""

    def expect(self, plan: Plan) -> None:
        """Lets that run go ahead under the plan that it will probably have."""


class Progress:
    """Is told how the search is getting on. By itself it shows nothing."""

    def question(self, text: str) -> None: ...

    def suspects(self, count: int) -> None: ...

    def probed(self, count: int) -> None: ...

    def tell(self, text: str) -> None: ...

    def job_printed(self, line: str) -> None: ...
