"""How many passes it takes to believe that a flaky failure has gone."""

import math

DOUBT = 0.005
"""The accepted chance that a plan which still fails passes every run by luck."""


def passes_needed(failures: int, runs: int) -> int:
    """Returns how many passes in a row luck does not explain, when failing plans failed in `failures` of `runs`.

    The rate is estimated with one pass and one failure added, so that a short record does not look certain.
    """
    rate = (failures + 1) / (runs + 2)
    return math.ceil(math.log(DOUBT) / math.log(1 - rate))
