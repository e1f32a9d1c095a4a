"""What the user has asked of the search."""

from dataclasses import dataclass

from torchblame.model.decisions.kinds import Kind, Stage
from torchblame.model.decisions.settings import Setting


@dataclass(frozen=True)
class Scope:
    stage: Stage | None = None
    kinds: frozenset[Kind] = frozenset()
    """If there are any, only these are searched."""
    extra_settings: tuple[Setting, ...] = ()
    culprit_only: bool = False
    compare: bool = True
    """Whether compiled calls are compared with eager."""
    whole_callable: bool = False
    confirm: bool | None = None
    """Whether a cause that was found in one call is tried in a new start. By default it is, if that is harmless."""
    go_on: bool = False
    """Whether the held job is given the cure, and runs on."""

    def includes(self, kind: Kind) -> bool:
        return not self.kinds or kind in self.kinds
