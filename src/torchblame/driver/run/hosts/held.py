"""The job's own process, held at its failing call, and forks of it where those are safe."""

import math

from torchblame.debug_log import swallowed
from torchblame.driver.run.allowance import Allowance
from torchblame.driver.run.news import News
from torchblame.driver.run.processes.held_job import ForkFailedError
from torchblame.driver.run.processes.launcher import Launcher
from torchblame.model.protocol.held import HeldCall, HeldPart, HeldProbe
from torchblame.model.protocol.outcome import Outcome
from torchblame.model.protocol.probing import Request, Variant

SMALL_CALL = 16 << 20
"""A held call with more bytes of inputs than this is made in place and in no fork, unless --jobs says otherwise."""


class InHeldJob:
    def __init__(self, launcher: Launcher, allowance: Allowance, news: News) -> None:
        self._launcher, self._allowance, self._news = launcher, allowance, news
        self._forkable: dict[str, HeldCall] = {}
        self.keeps_warm_parent = False

    def learn_from(self, outcome: Outcome) -> None:
        if outcome.held and outcome.held.can_fork:
            self._forkable[outcome.held.id] = outcome.held

    def takes(self, subject: Variant | HeldProbe, *, fresh: bool) -> bool:
        return isinstance(subject, HeldProbe)

    def width(self, subject: HeldProbe) -> int:
        call = self._forkable.get(subject.id)
        is_worth_it = call and (self._allowance.limits.jobs or call.input_bytes <= SMALL_CALL)
        return self._allowance.width_on(()) if is_worth_it else 1

    def run(self, request: Request, subject: HeldProbe, *, hold: bool) -> Outcome:
        if subject.part is HeldPart.REST:
            outcome = self._launcher.probe_held(request, subject, self._allowance.limits.timeout or math.inf)
            self._news.of_the_end(outcome)
            return outcome
        if not self.keeps_warm_parent:
            self.keeps_warm_parent = True  # From now on, for whatever starts it again.
            self._launcher.stop_warming()
        limit = self._allowance.usual_timeout
        if self.width(subject) > 1 and not request.fresh:
            try:
                return self._launcher.probe_held(request, subject, limit, fork=True)
            except ForkFailedError:
                swallowed("forking the held job")
                self._forkable.pop(subject.id, None)
        return self._launcher.probe_held(request, subject, limit)
