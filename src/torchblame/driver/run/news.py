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
    """Shows the job's last line of output, or every line with `echo`, and reports each new failure once."""

    def __init__(self, progress: Progress, *, echo: bool) -> None:
        self._progress, self._echo = progress, echo
        self._reported: list[Failure] = []
        self._is_muted = False

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Hides the job's output, as while a held job is left to fail with a traceback that says nothing new."""
        self._is_muted = True
        try:
            yield
        finally:
            self._is_muted = False

    def listener(self) -> Listener:
        """Returns a listener for one start. Most probes get none, since many of them are meant to fail."""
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
        """Reports the run's failure if that was not done as it happened, as for a signal or the script's own check."""
        if outcome.failure and not outcome.held and not any(map(outcome.failure.same_as, self._reported)):
            self._noticed(Noticed(outcome.failure))

    def _noticed(self, event: Noticed) -> None:
        failure = structs.replace(event.failure, ranks=())
        if any(failure == each or (event.may_be_caught and failure.same_as(each)) for each in self._reported):
            return
        self._reported.append(failure)
        places = "".join(f", at {each.file}:{each.line}" for each in failure.source[-1:])
        opening = "Wrong" if failure.ending is Ending.WRONG else "Failed"
        ending = " The script may catch this, so it is left to go on." if event.may_be_caught else ""
        self._progress.tell(f"{opening}: {str(failure)[:_LONGEST_FAILURE]}{places}.{ending}")


def _as_shown(line: bytes) -> str:
    """Returns the line as a terminal would leave it, without colours or what a progress bar has overwritten."""
    text = re.sub(r"\x1b\[[\d;?]*[A-Za-z]", "", line.decode(errors="replace"))
    return text.rstrip().rpartition("\r")[2]
