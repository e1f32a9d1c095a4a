"""Saves in `kept/` the content that cannot stay among the user's files, but may be of value."""

import filecmp
import os
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

from torchblame.driver.run.files.restoring import write_out
from torchblame.model.files.territory import Territory, is_under
from torchblame.model.files.versions import Version, look
from torchblame.model.results import KEPT


def rescue(version: Version, path: str, territory: Territory) -> str:
    """Copies a version of `path` into `kept/1/`, or the next such folder that lacks it, and returns the copy."""
    name = os.path.relpath(path, territory.cwd if is_under(path, territory.cwd) else "/")
    earlier = []
    for number in count(1):
        place = Path(territory.out, KEPT, str(number), name)
        if os.path.lexists(place):
            earlier.append(place)
        elif not any(up.is_symlink() or up.is_file() for up in place.parents):
            break
    place.parent.mkdir(parents=True, exist_ok=True)
    write_out(version, path, str(place))
    for copy in earlier:
        if version.is_file and look(str(copy)).is_file and filecmp.cmp(copy, place, shallow=False):
            place.unlink()
            with suppress(OSError):  # They go only if they are empty.
                os.removedirs(place.parent)
            return str(copy)
    return str(place)


def rescue_folder(folder: str, territory: Territory) -> str:
    """Moves a whole undo log into `kept/`, and returns where it is."""
    places = (os.path.join(territory.out, KEPT, f"log-{number}") for number in count(1))
    place = next(place for place in places if not os.path.lexists(place))
    os.makedirs(os.path.dirname(place), exist_ok=True)
    return str(shutil.move(folder, place))
