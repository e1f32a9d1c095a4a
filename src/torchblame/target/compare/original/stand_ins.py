"""What a rehearsal gets in place of the things that speak to the user, or that remember calls."""

import logging
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from torchblame.target.compare.original import objects
from torchblame.target.compare.original.stopping import Stop


class SilentLogger(logging.Logger):
    """Says nothing, but has the level of the program's logger, since code may compute more when it will be heard."""

    def __init__(self, name: str | None = None, like: logging.Logger | None = None) -> None:
        super().__init__(name or "root")
        known, parts = logging.Logger.manager.loggerDict, self.name.split(".")
        above = (known.get(".".join(parts[:end])) for end in range(len(parts), 0, -1))
        like = like or next((each for each in above if isinstance(each, logging.Logger)), logging.root)
        self.level, self.parent, self.disabled = like.level, None, like.disabled
        self._effective = logging.Logger.getEffectiveLevel(like)

    def getEffectiveLevel(self) -> int:
        return self.level or self._effective

    def isEnabledFor(self, level: int) -> bool:
        return not self.disabled and logging.Logger.manager.disable < level >= self.getEffectiveLevel()

    def _log(self, *args: Any, **kwargs: Any) -> None:
        """Drops the message."""


def silent_logger(name: str | None = None) -> logging.Logger:
    """Stands in for `logging.getLogger`."""
    return SilentLogger(name)


def say_nothing(*args: Any, **kwargs: Any) -> None:
    """Stands in for `print` and `warnings.warn`."""


class _NotCached(BaseException):
    pass


def _refuse_calls(frame: FrameType, event: str, arg: Any) -> None:
    if event == "call":
        raise _NotCached


def reading_only(cached: Any, uncached: Callable[..., Any], stop: Stop) -> Callable[..., Any]:
    """Stands in for a library's `lru_cache`. It adds no entry, and hands out nothing that could be changed."""

    def call(*args: Any, **kwargs: Any) -> Any:
        watching, is_cached = sys.getprofile(), True
        try:
            sys.setprofile(_refuse_calls)
            found = cached(*args, **kwargs)
        except _NotCached:
            is_cached = False
        finally:
            sys.setprofile(watching)
        if not is_cached:
            found = uncached(*args, **kwargs)
        if not all(map(objects.is_immutable, found if type(found) is tuple else (found,))):
            stop(f"uses what {cached.__name__} keeps in its cache")
        return found

    return call
