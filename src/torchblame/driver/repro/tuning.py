"""Takes chance out of a repro whose fault needs the launch configuration that autotuning happened to choose."""

from collections.abc import Iterable
from itertools import chain

from torchblame.model.decisions.decision import Decision, choice_in
from torchblame.model.decisions.kinds import Kind
from torchblame.model.programs.program import Statement

_IMPORT = "from torch._inductor.runtime.triton_heuristics import CachingAutotuner, config_to_dict"
# A compile worker lists a kernel's configurations, but the script's own process times them.
_TIMING = """\
def rigged_timing(tuner, launcher, *args, **kwargs):
    # Lets the launch configuration win that won in the failing run.
    return 2.0 - (dict({winner}).items() <= config_to_dict(launcher.config).items())"""


def same_winner(*needed: Iterable[Decision]) -> tuple[Statement, ...]:
    """Returns set-up, in plain torch, that makes autotuning choose as it did. Probes need none."""
    chosen = [each for each in chain(*needed) if each.kind is Kind.LAUNCH_CONFIG]
    if not chosen:
        return ()
    timing = _TIMING.format(winner=choice_in(chosen[0].id).replace(",", ", "))
    return Statement(_IMPORT), Statement(timing), Statement("CachingAutotuner.bench = rigged_timing")
