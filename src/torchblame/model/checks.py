"""The user's choices about the checks that run inside probes."""

from msgspec import Struct

from torchblame.model.comparison import Checking
from torchblame.model.mismatch import Scope


class CheckOptions(Struct, frozen=True, omit_defaults=True):
    scope: Scope = "all"
    ignore: tuple[str, ...] = ()
    checking: Checking = Checking()
