"""Tells the user what the job prints, and what goes wrong in it, while it runs."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import structs

from torchblame.driver.run.processes.running import Listener
from torchblame.model.failure import Ending, Failure
from torchblame.model.protocol.events import Noticed
from torchblame.model.protocol.outcome import Outcome
from torchblame.model.protocol.probing import Progress

_LONGEST_LINE, _LONGEST_FAILURE = 4000, 300


class News:
    """With `echo`, every line of the job is shown, and not only its last."""

    def __init__(self, progress: Progress, *, echo: bool) -> None:
        self._progress, self._echo = progress, echo
        self._told: list[Failure] = []
        self._is_muted = False

    @contextmanager
    def muted(self) -> Iterator[None]:
        """For a job that is let fail. Its traceback has nothing new."""
        self._is_muted = True
        try:
            yield
        finally:
            self._is_muted = False

    def listener(self) -> Listener:
        """For a start whose failure would be news. Most probes get none, since many of them are meant to fail."""
        unfinished = b""

        def printed(chunk: bytes) -> None:
            nonlocal unfinished
            if self._is_muted:
                return
            *lines, unfinished = (unfinished[-_LONGEST_LINE:] + chunk).split(b"\n")
            if self._echo:
                for line in lines:
                    self._progress.tell(_as_shown(line))
            elif last := next(filter(None, map(_as_shown, [unfinished, *reversed(lines)])), None):
                self._progress.job_printed(last)

        return Listener(printed, self._noticed)

    def of_the_end(self, outcome: Outcome) -> None:
        """Tells of a failure that was not seen coming, such as a signal or the script's own check."""
        if outcome.failure and not outcome.held and not any(map(outcome.failure.same_as, self._told)):
            self._noticed(Noticed(outcome.failure))

    def _noticed(self, event: Noticed) -> None:
        failure = structs.replace(event.failure, ranks=())
        if any(failure == each or (event.may_be_caught and failure.same_as(each)) for each in self._told):
            return
        self._told.append(failure)
        places = "".join(f", at {each.file}:{each.line}" for each in failure.source[-1:])
        opening = "Wrong" if failure.ending is Ending.WRONG else "Failed"
        ending = " The script may catch this, so it is left to go on." if event.may_be_caught else ""
        self._progress.tell(f"{opening}: {str(failure)[:_LONGEST_FAILURE]}{places}.{ending}")


def _as_shown(line: bytes) -> str:
    """What a terminal would be left with: a progress bar writes over itself, and may use colours."""
    text = re.sub(r"\x1b\[[\d;?]*[A-Za-z]", "", line.decode(errors="replace"))
    return text.rstrip().rpartition("\r")[2]
