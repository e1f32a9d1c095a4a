"""Places in a module's Python code, told more finely than by a line."""

import inspect
import linecache
import re
import sys
import traceback
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from types import FrameType
from typing import Any

from torchblame.model.source import Owner, Source, owner, pick_sources, source_at

_LONGEST = 70


@dataclass(frozen=True)
class Site:
    source: tuple[Source, ...] = ()
    expression: str = ""
    """What was being evaluated there. Python 3.10 does not say."""


@dataclass(frozen=True)
class Divergence:
    """Where a program and its original part ways."""

    ops: tuple[str, ...]
    site: Site
    what: str = ""
    """What differs, if it is not the result of the expression at the site."""

    def __str__(self) -> str:
        return self.what or self.site.expression or self.ops[0]


def site_in(stack: Iterable[tuple[FrameType, int]] | None = None) -> Site:
    """Returns the innermost place outside torch in these frames, which go from the inside out, or in the live ones."""
    frames = list(traceback.walk_stack(sys._getframe()) if stack is None else stack)
    source = pick_sources((frame.f_code.co_filename, line) for frame, line in frames)
    theirs = (frame for frame, _ in frames if owner(frame.f_code.co_filename) in (Owner.USER, Owner.LIBRARY))
    return Site(source, "".join(map(_expression_in, islice(theirs, 1))))


def _expression_in(frame: FrameType) -> str:
    if not hasattr(frame.f_code, "co_positions"):
        return ""
    first, last, start, end = next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    if first is None or first != last:
        return ""
    text = linecache.getline(frame.f_code.co_filename, first).encode()[start:end].decode(errors="ignore").strip()
    return text if len(text) <= _LONGEST else text[:_LONGEST] + "..."


def definition_of(module: Any, name: str) -> tuple[Source, ...]:
    """Returns the line of an `__init__` that sets the parameter or buffer with this dotted name."""
    path, _, attribute = name.rpartition(".")
    sets = re.compile(rf"""\.{re.escape(attribute)}\s*(:.*)?=[^=]|["']{re.escape(attribute)}["']""")
    with suppress(AttributeError, OSError, TypeError):
        for kind in type(module.get_submodule(path)).__mro__:
            function = vars(kind).get("__init__")
            if inspect.isfunction(function) and owner(file := function.__code__.co_filename) is not Owner.TORCH:
                lines, first = inspect.getsourcelines(function)
                if found := [number for number, line in enumerate(lines, first) if sets.search(line)]:
                    return (source_at(file, found[0]),)
    return ()
