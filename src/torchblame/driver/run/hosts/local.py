"""A new process on this machine: a fork of the warm parent where that will do, and otherwise a fresh one."""

import math
import threading
from collections.abc import Sequence
from pathlib import Path
from queue import SimpleQueue

import msgspec
from msgspec import structs

from torchblame.driver.run import machine
from torchblame.driver.run.allowance import Allowance
from torchblame.driver.run.folder import Folder
from torchblame.driver.run.news import News
from torchblame.driver.run.processes.launcher import Launcher
from torchblame.model.decisions.plan import COMPARED, Watch
from torchblame.model.programs import capture
from torchblame.model.protocol.held import HeldProbe
from torchblame.model.protocol.outcome import Outcome
from torchblame.model.protocol.probing import Request, Variant
from torchblame.model.protocol.spec import Capturing


class OnThisMachine:
    """A call that goes wrong in the script's first run is captured into `folder`."""

    def __init__(self, launcher: Launcher, allowance: Allowance, news: News, folder: Folder) -> None:
        self._launcher, self._allowance, self._news, self._folder = launcher, allowance, news, folder
        self._capturing = threading.Lock()

    def takes(self, subject: Variant | HeldProbe, *, fresh: bool) -> bool:
        return isinstance(subject, Variant)

    def width(self, subject: Variant) -> int:
        allowance = self._allowance
        if subject.script:
            return allowance.width_on(subject.devices)
        return allowance.width_on(allowance.first.devices) if allowance.first and allowance.may_overlap else 1

    def share_out(self, variants: Sequence[Variant]) -> None:
        """Divides the machine's GPUs among the next batch of probes."""
        self._shares: SimpleQueue[dict[str, str]] = SimpleQueue()
        for share in machine.gpu_shares(min(map(self.width, variants), default=0), self._allowance.gpus_for(*variants)):
            self._shares.put(share)

    def run(self, request: Request, subject: Variant, *, hold: bool) -> Outcome:
        limits, is_first = self._allowance.limits, self._allowance.first is None and not request.variant
        holds = hold and Watch.EAGER in request.plan.watch
        goes_on = is_first and holds and limits.goes_on
        draft, share = self._folder.scratch / f"capture-{request.attempt}", self._shares.get()
        early = request.plan.capture_before
        if early:
            draft = draft.with_name(f"{draft.name}-early")
        may_capture = (early or request.plan == COMPARED) and not request.variant and not self._folder.capture.exists()
        try:
            outcome = self._launcher.launch(
                request,
                (limits.timeout or math.inf) if goes_on else self._allowance.timeout(request, subject),
                listener=self._news.listener() if is_first or holds else None,
                hold=holds,
                goes_on=goes_on,
                watch_footprint=self._allowance.wants_footprint(request),
                capture=Capturing(str(draft), limits.capture) if may_capture else None,
                variables=share,
            )
        finally:
            self._shares.put(share)
        if is_first:
            self._news.of_the_end(outcome)
        if not (may_capture and outcome.failure and draft.exists()):
            return outcome
        if early:
            if outcome.fatal_call != early:
                return outcome
            described = structs.replace(capture.load(draft), failure=outcome.failure)
            (draft / capture.DESCRIPTION).write_bytes(msgspec.json.format(msgspec.json.encode(described)) + b"\n")
        return self._with_capture(outcome, draft)

    def _with_capture(self, outcome: Outcome, draft: Path) -> Outcome:
        own = capture.load(draft)
        with self._capturing:  # Repeats of the first run may fail side by side, and the first capture serves them all.
            if not self._folder.capture.exists():
                self._folder.keep_capture(draft)
        kept = capture.load(self._folder.capture)
        is_alike = kept.call == own.call and kept.failure.same_as(own.failure)
        return structs.replace(outcome, capture=kept) if is_alike else outcome
