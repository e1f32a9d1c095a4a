"""How a run went wrong."""

import re
from enum import Enum
from operator import attrgetter

from msgspec import Struct

from torchblame.model.checks.comparison import Difference
from torchblame.model.limits import Limit
from torchblame.model.source import Source

LONGEST_MESSAGE = 4000
_identity = attrgetter("ending", "what", "signature", "compiling")
_DEVICE_FAULT = re.compile(
    r"(?:(?:CUDA|HIP)(?: driver)? (?:error|warning):|Triton Error \[(?:CUDA|HIP)\]:|Cuda failure).{0,40}?"
    r"(an illegal memory access|an illegal instruction|device-side assert|misaligned address|unspecified launch failure"
    r"|hardware stack error|invalid program counter|operation not supported on global/shared address space"
    r"|the launch timed out)"
)
"""The errors after which CUDA refuses all work in that process. Running out of memory is not among them."""


class Ending(str, Enum):
    EXCEPTION = "exception"
    STATUS = "status"
    SIGNAL = "signal"
    """The process was killed, or a kernel faulted on the GPU, which leaves as little to go on with."""
    TIMEOUT = "timeout"
    WRONG = "wrong"
    """A compiled call disagreed with eager, and the script was stopped there."""
    JUDGED = "judged"
    """A person said that the run was bad."""


class DataDependent(Struct, frozen=True):
    """A size or a number that is read from a tensor's values, which torch calls unbacked."""

    symbol: str
    source: tuple[Source, ...] = ()


class Failure(Struct, frozen=True):
    ending: Ending
    what: str
    """The exception's type, the signal's name, the exit status, or the symptom of a wrong call."""
    signature: str = ""
    """Where it arose, in terms that do not depend on the plan or on the figures in the message."""
    message: str = ""
    source: tuple[Source, ...] = ()
    compiling: bool = False
    """Whether the compiler was at work, as opposed to the script or the compiled code."""
    traced_source: tuple[Source, ...] = ()
    """For an error from Dynamo, the line that it was tracing."""
    ranks: tuple[int, ...] = ()
    """In a job of several processes, those that were seen to go wrong. The others are ended as soon as one does."""
    in_generated_code: bool = False
    traced_calls: tuple[tuple[str, int], ...] = ()
    """For an error from Dynamo, the file and the line in each function that it had followed a call into."""
    gist: str = ""
    """For a compile error, the innermost error's type and its most telling line."""
    raised_at: str = ""
    op: str = ""
    """The op that the compiler was tracing or lowering."""
    call: str = ""
    """That op with its arguments."""
    data_dependent: tuple[DataDependent, ...] = ()
    limit: Limit | None = None
    """The limit of torch's design that the error stands for."""
    on_device: bool = False
    """Whether a kernel faulted on the GPU. `source` is then only where that came to light."""

    @classmethod
    def of_device(cls, text: str) -> "Failure | None":
        """Returns the fault of a GPU kernel that the text tells of. It is the same whoever reports it, and where."""
        found = _DEVICE_FAULT.search(text)
        return (
            cls(Ending.SIGNAL, "CUDA error", found[1], text[found.start() :][:LONGEST_MESSAGE], on_device=True)
            if found
            else None
        )

    @classmethod
    def of(cls, difference: Difference) -> "Failure":
        return cls(Ending.WRONG, difference.symptom, message=str(difference))

    def same_as(self, other: "Failure") -> bool:
        """Whether both ended alike, at the same place, and both inside or both outside the compiler."""
        return _identity(self) == _identity(other)

    @property
    def is_comparison(self) -> bool:
        """Whether it was raised by `torch.testing.assert_close`."""
        return self.what == "AssertionError" and "_comparison.py" in self.signature

    @property
    def could_be_a_check(self) -> bool:
        """Whether the script may have ended itself because it did not like a result."""
        is_compilers = self.compiling or self.in_generated_code or self.limit is not None
        return self.ending in (Ending.EXCEPTION, Ending.STATUS, Ending.JUDGED) and not is_compilers

    def __str__(self) -> str:
        noun = "ranks" if len(self.ranks) > 1 else "rank"
        return f"on {noun} {', '.join(map(str, self.ranks))}, {self._how}" if self.ranks else self._how

    @property
    def _how(self) -> str:
        if self.on_device:
            return f"{self.what}: {self.signature}"
        when = " while compiling" if self.compiling else ""
        if self.ending is Ending.EXCEPTION:
            headline = self.gist.removeprefix(self.what).lstrip(": ") or next(iter(self.message.splitlines()), "")
            return f"{self.what}{when}" + (f": {headline}" if headline else "")
        if self.ending in (Ending.WRONG, Ending.JUDGED):
            return self.message
        if self.ending is Ending.STATUS:
            return f"exit status {self.what}" + (" after a compile error" if self.compiling else "")
        return f"killed by {self.what}{when}" if self.ending is Ending.SIGNAL else f"no end after {self.what}{when}"
