"""The folder that holds the undo logs. What is in it says, at any moment, what must be done to put the files back.

territory   which files are the user's
first/      the first start's log, and its `effects` once it has ended
rewound/    the log of undoing the first start, and what that `placed` once it was complete
later-N/    the log of the later starts that are under way, and the `listing` from before them
ahead/      files that were kept ahead of time
"""

import json
import os
import shutil
from pathlib import Path
from typing import TypeVar

import msgspec

T = TypeVar("T")


def save(path: Path, value: object) -> None:
    """Writes JSON in one step. Unlike msgspec, `json` takes any file name."""
    draft = path.with_name(f"{path.name}.draft")
    draft.write_text(json.dumps(value, default=sorted))
    draft.replace(path)


def load(path: Path, kind: type[T]) -> T | None:
    """Returns what `save` wrote, or None if the file is missing or is not JSON."""
    try:
        saved = json.loads(path.read_text())
    except (FileNotFoundError, ValueError):
        return None
    return msgspec.convert(saved, kind)


def discard(folder: Path) -> None:
    """Removes a log's folder. It is renamed first, since a kill could otherwise leave a misleading half."""
    trash = folder.with_name("trash")
    shutil.rmtree(trash, ignore_errors=True)
    if folder.exists():
        os.rename(folder, trash)
        shutil.rmtree(trash, ignore_errors=True)
