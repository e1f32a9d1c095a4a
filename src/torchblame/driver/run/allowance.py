"""How long a probe may take and how many may run at once, by the user's limits and by what the first run showed."""

from collections.abc import Iterable
from dataclasses import dataclass

from torchblame.driver.run import machine
from torchblame.model.decisions.plan import Watch
from torchblame.model.failure import Ending
from torchblame.model.programs import capture
from torchblame.model.protocol.outcome import Outcome
from torchblame.model.protocol.probing import Request, Variant

FIRST_TIMEOUT = 1800.0
_TORCH_ALONE = 1 << 30
_SURVEY_GRACE = 60


@dataclass(frozen=True)
class Limits:
    timeout: float | None = None
    """Seconds for each probe."""
    jobs: int | None = None
    budget: float | None = None
    """Seconds for all of them."""
    capture: int = capture.DEFAULT_LIMIT
    """The most bytes that a capture may take."""
    goes_on: bool = False
    """Whether the job is to be cured where it goes wrong, and run to its end. Only `timeout` then limits it."""


@dataclass
class Allowance:
    limits: Limits
    first: Outcome | None = None
    knows_footprint: bool = False
    may_overlap: bool = False
    """Runs of the script take turns until one has shown that they need not."""
    is_crowded: bool = False
    """Whether a probe has run out of memory."""

    def wants_footprint(self, request: Request) -> bool:
        return not request.variant and not self.knows_footprint

    def timeout(self, request: Request, variant: Variant) -> float:
        first, usual = self.first, self.usual_timeout
        was_cut_short = first and first.failure and first.failure.ending is Ending.WRONG
        if first and was_cut_short and Watch.FAKES in request.plan.watch and not request.variant:
            return min(usual, round(_SURVEY_GRACE + 3 * first.seconds))  # It only records, and the job may be long.
        return min(usual, variant.timeout or usual)

    @property
    def usual_timeout(self) -> float:
        if self.limits.timeout is not None:
            return self.limits.timeout
        first = self.first
        if first is None or (first.failure and first.failure.ending is Ending.TIMEOUT):
            return FIRST_TIMEOUT
        # The first run may have had warm caches, and may have died long before the script's end.
        return max(FIRST_TIMEOUT, round(10 * first.seconds))

    def width_on(self, devices: Iterable[str]) -> int:
        """Returns how many probes that use these devices may run at once on this machine."""
        if self.is_crowded:
            return 1
        if self.limits.jobs is not None:
            return self.limits.jobs
        if set(devices) - {"cpu", "meta"}:
            return 1  # Two copies of the script may not fit into the device's memory.
        return machine.default_jobs(self.first.footprint.memory if self.first else _TORCH_ALONE)

    def gpus_for(self, *variants: Variant) -> int:
        """Returns how many GPUs a probe must see."""
        devices = (device.partition(":") for variant in variants for device in variant.devices)
        named = (int(index or 0) + 1 for kind, _, index in devices if kind == "cuda")
        return max([self.first.gpus if self.first else 0, *named])
