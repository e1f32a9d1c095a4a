"""Lists the working directory, to notice the changes that no hook sees."""

import os
import time
from collections import deque
from itertools import islice
from typing import NamedTuple

from torchblame.model.files.territory import Territory
from torchblame.model.files.versions import ABSENT, Version, look, parents
from torchblame.model.results import STATE

_MOST_ENTRIES, _MOST_IN_A_FOLDER, _SECONDS = 20_000, 5_000, 1.0
_OF_OTHER_TOOLS = {".git", ".hg", ".svn", ".idea", ".vscode", ".ipynb_checkpoints", "node_modules"}
_MARKS_OF_OTHER_TOOLS = {STATE, "pyvenv.cfg", "conda-meta"}


class Listing(NamedTuple):
    versions: dict[str, Version]
    complete: set[str]
    """The folders of which every entry is listed."""
    foreign: set[str]
    """The folders that belong to other tools."""

    def version_of(self, path: str) -> Version | None:
        """Returns what was at the path, or None if the listing did not reach it."""
        if path in self.versions:
            return self.versions[path]
        nearest = next((up for up in parents(path) if up in self.versions), None)
        return ABSENT if nearest and (nearest in self.complete or not self.versions[nearest].is_folder) else None


def listing_of(territory: Territory) -> Listing:
    """Lists the working directory breadth first, so that a large data set uses up the limits last."""
    listing = Listing({territory.cwd: look(territory.cwd)}, set(), set())
    waiting, deadline = deque([territory.cwd]), time.monotonic() + _SECONDS
    while waiting and len(listing.versions) < _MOST_ENTRIES and time.monotonic() < deadline:
        folder = waiting.popleft()
        try:
            with os.scandir(folder) as entries:
                names = [entry.name for entry in islice(entries, _MOST_IN_A_FOLDER + 1)]
        except OSError:
            continue
        is_foreign = os.path.basename(folder) in _OF_OTHER_TOOLS or not _MARKS_OF_OTHER_TOOLS.isdisjoint(names)
        if is_foreign and folder != territory.cwd:
            listing.foreign.add(folder)
        elif len(names) <= _MOST_IN_A_FOLDER:
            for path in (os.path.join(folder, name) for name in names):
                listing.versions[path] = version = look(path)
                if version.is_folder and territory.has(path):
                    waiting.append(path)
            listing.complete.add(folder)
    return listing
