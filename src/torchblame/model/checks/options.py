"""The user's choices about the checks that run inside probes."""

from msgspec import Struct

from torchblame.model.checks.comparison import Checking
from torchblame.model.checks.mismatch import OpScope


class CheckOptions(Struct, frozen=True, omit_defaults=True):
    scope: OpScope = "all"
    ignore: tuple[str, ...] = ()
    checking: Checking = Checking()
