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
from typing import Any

from torchblame.driver.run.files.effects import Effect
from torchblame.driver.run.files.listing import Listing
from torchblame.model.files.versions import Version


def save(path: Path, value: object) -> None:
    """Writes JSON in one step. Unlike msgspec, `json` takes any file name."""
    draft = path.with_name(f"{path.name}.draft")
    draft.write_text(json.dumps(value, default=sorted))
    draft.replace(path)


def load(path: Path) -> Any:
    """What was saved, or None."""
    try:
        return json.loads(path.read_text())
    except (FileNotFoundError, ValueError):
        return None


def versions_from(saved: dict[str, list[Any]]) -> dict[str, Version]:
    return {path: Version(*fields) for path, fields in saved.items()}


def listing_from(saved: list[Any]) -> Listing:
    return Listing(versions_from(saved[0]), set(saved[1]), set(saved[2]))


def effects_from(saved: dict[str, list[Any]]) -> dict[str, Effect]:
    return {path: Effect(Version(*found), Version(*left), *rest) for path, (found, left, *rest) in saved.items()}


def discard(folder: Path) -> None:
    """Removes a log. It stops counting in one step, since half a log would mislead."""
    trash = folder.with_name("trash")
    shutil.rmtree(trash, ignore_errors=True)
    if folder.exists():
        os.rename(folder, trash)
        shutil.rmtree(trash, ignore_errors=True)
