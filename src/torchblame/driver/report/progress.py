"""Shows the question being asked and the suspects left: one live line on a terminal, plain lines elsewhere."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from torchblame.driver.report.text import printable
from torchblame.model.protocol.probing import Progress

_LONGEST_LINE = 200
_ECHO_EVERY = 2.0
"""Where there is no terminal, the seconds between two of the job's lines."""


class PlainProgress(Progress):
    def __init__(self) -> None:
        self.started = time.monotonic()
        self.asking = ""
        self.left: int | None = None
        self.probes = 0
        self.last_line, self.echoed = "", self.started

    def question(self, text: str) -> None:
        if text != self.asking:
            self.asking, self.left, self.last_line = text, None, ""
            self.show(text)

    def suspects(self, count: int) -> None:
        if count != self.left:
            self.left = count
            self.show(f"  {count} suspects left")

    def probed(self, count: int) -> None:
        self.probes = count

    def tell(self, text: str) -> None:
        print(printable(text), file=sys.stderr, flush=True)

    def job_printed(self, line: str) -> None:
        self.last_line = printable(line)[:_LONGEST_LINE]
        if time.monotonic() > self.echoed + _ECHO_EVERY:
            self.echoed = time.monotonic()
            self.show(f"  the job prints: {self.last_line}")

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Hides the live line while the caller prints to standard output, which may be the same terminal."""
        yield

    def show(self, text: str) -> None:
        self.tell(f"[{time.monotonic() - self.started:4.0f} s, {self.probes:3} probes] {text}")


class _LiveProgress(PlainProgress):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self.console, self.spinner = console, Spinner("dots")
        self.live = Live(self, console=console, transient=True, refresh_per_second=8, redirect_stdout=False)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.live.stop()
        yield
        self.live.start()

    def tell(self, text: str) -> None:
        self.console.print(Text(printable(text)), soft_wrap=True)

    def show(self, text: str) -> None:
        pass

    def __rich__(self) -> Spinner:
        left = f"{self.left} suspects left, " if self.left else ""
        figures = f"  {left}{self.probes} probes, {time.monotonic() - self.started:.0f} s"
        printed = f"\n  {self.last_line[: self.console.width - 4]}" if self.last_line else ""
        self.spinner.text = Text.assemble(self.asking, (figures + printed, "dim"))
        return self.spinner


@contextmanager
def showing_progress() -> Iterator[PlainProgress]:
    console = Console(stderr=True)
    if not console.is_terminal or console.is_dumb_terminal:
        yield PlainProgress()
        return
    progress = _LiveProgress(console)
    with progress.live:
        yield progress
