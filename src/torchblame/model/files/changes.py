"""What a job did to the user's files."""

import os
from collections.abc import Iterable
from enum import Enum
from pathlib import PurePath

from msgspec import Struct

_MOST_NAMED, _LONGEST_NAME = 3, 60


class ChangeKind(str, Enum):
    CREATED = "created"
    CHANGED = "changed"
    APPENDED = "appended"
    REMOVED = "removed"


class FileChange(Struct, frozen=True):
    path: str
    """The absolute path, with a trailing slash for a folder."""
    how: ChangeKind


def outermost(changes: Iterable[FileChange]) -> tuple[FileChange, ...]:
    """Sorts the changes, and lets a created or removed folder stand for its contents."""
    result: list[FileChange] = []
    folder = None
    for change in sorted(set(changes), key=lambda change: change.path):
        if not (folder and change.path.startswith(folder)):
            result.append(change)
            if change.path.endswith("/") and change.how in (ChangeKind.CREATED, ChangeKind.REMOVED):
                folder = change.path
    return tuple(result)


def summary(changes: Iterable[FileChange]) -> str:
    """Returns one line, such as `created results/ and latest.pt; appended to metrics.csv`, or an empty string."""
    changes, clauses = outermost(changes), []
    for how in ChangeKind:
        if paths := [change.path for change in changes if change.how is how]:
            clauses.append(f"{'appended to' if how is ChangeKind.APPENDED else how.value} {named(paths)}")
    return "; ".join(clauses)


def named(paths: Iterable[str]) -> str:
    """Returns a phrase with the first few paths, relative to the current directory where they are under it."""
    paths = list(paths)
    names = [_short(path) for path in paths[:_MOST_NAMED]]
    if len(paths) > _MOST_NAMED:
        names.append(f"{len(paths) - _MOST_NAMED} more")
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def _short(path: str) -> str:
    if PurePath(path).is_relative_to(os.getcwd()):
        path = os.path.relpath(path) + ("/" if path.endswith("/") else "")
    path = "".join(letter if letter.isprintable() else "?" for letter in path)
    return path if len(path) <= _LONGEST_NAME else "..." + path[3 - _LONGEST_NAME :]
