"""Keeps the working directory's files ahead of time, against changes that no hook sees coming."""

import os
import shutil
import time
from contextlib import suppress

from torchblame.driver.run.files.listing import Listing
from torchblame.model.files.log import has_room
from torchblame.model.files.territory import Territory
from torchblame.model.files.versions import Version

_LARGEST_COPY, _BUDGET, _SECONDS = 16 << 20, 64 << 20, 1.0


def keep_ahead(listing: Listing, territory: Territory, folder: str) -> None:
    """Copies the small files. A large one gets a hard link, which saves it from removal but not from a rewrite."""
    os.makedirs(folder, exist_ok=True)
    left, deadline = _BUDGET, time.monotonic() + _SECONDS
    for path, version in listing.versions.items():
        if time.monotonic() > deadline:
            break
        if version.is_file and territory.has(path):
            kept = kept_ahead(version, folder)
            with suppress(OSError):
                if version.size <= min(left, _LARGEST_COPY) and has_room(folder, version.size):
                    left -= version.size
                    os.replace(shutil.copyfile(path, os.path.join(folder, "draft")), kept.copy)
                else:
                    os.link(path, kept.link)


def kept_ahead(version: Version, folder: str) -> Version:
    """Returns the listed version, with its `link` set to where `keep_ahead` puts its content."""
    if version.link or not version.is_file:
        return version
    return version._replace(link=os.path.join(folder, f"{version.inode}-{version.size}-{version.mtime}"))
