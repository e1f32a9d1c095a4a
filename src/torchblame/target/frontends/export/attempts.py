"""One use of an exported program. The agent hooks `make` to compare it, and to hold the job if it goes wrong."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torchblame.model.checks.comparison import NotCompared
from torchblame.target.frontends.export.recipes import Recipe
from torchblame.target.patching import assigned


@dataclass(frozen=True)
class Attempt:
    """A call, or a step in making the program. For a step, the inputs are export's examples."""

    recipe: Recipe
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_call: bool = False
    breaks_assumptions: bool = False
    loader: Any = None
    """The package that is called, if it keeps no state."""
    state: list[tuple[str, Any, Any]] = field(default_factory=list)
    """For each tensor of the original: its name, itself, and the tensor whose values the program uses for it."""
    obstacle: NotCompared | None = None
    """Why the original is no reference for this call."""
    written: list[tuple[Any, Any]] = field(default_factory=list)
    """Each tensor that the program writes to, and a copy from before the call."""


class _UnderWay(threading.local):
    attempt: Attempt | None = None


under_way = _UnderWay()


def run(attempt: Attempt, action: Callable[[], Any]) -> Any:
    if under_way.attempt is not None:  # It is a part of another, as when a package is built from a module.
        return action()
    with assigned(under_way, attempt=attempt):
        return make(attempt, action)


def make(attempt: Attempt, action: Callable[[], Any]) -> Any:
    return action()
