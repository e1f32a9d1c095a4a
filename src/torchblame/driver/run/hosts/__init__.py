"""The places where a probe can run. `Pool._hosts` lists them, and the first that takes a probe runs it."""

from typing import Any, Protocol

from torchblame.model.protocol.held import HeldProbe
from torchblame.model.protocol.outcome import Outcome
from torchblame.model.protocol.probing import Request, Variant


class Host(Protocol):
    """`width` and `run` are given only a subject that it takes."""

    def takes(self, subject: Variant | HeldProbe, *, fresh: bool) -> bool:
        """Whether it can run this. A `fresh` probe must be as the user would start it, with no short cut."""

    def width(self, subject: Any) -> int:
        """Returns how many such probes it can run at once."""

    def run(self, request: Request, subject: Any, *, hold: bool) -> Outcome:
        """Runs one probe, from any thread. With `hold`, the job may be left waiting at a call that goes wrong."""
