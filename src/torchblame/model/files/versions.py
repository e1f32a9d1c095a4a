"""What is at a path at one moment, and how the content of a file is kept.

Content is kept in up to two files. One is a hard link, which outlasts a removal and keeps the file's identity. The
other is a copy of the last bytes: all of them before an overwrite, and none before an append. The bytes that the copy
lacks are still at the start of the file itself.
"""

import os
import stat
import zlib
from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

_CHUNK, _SAMPLE = 1 << 20, 4096


class Version(NamedTuple):
    mode: int = 0
    size: int = 0
    mtime: int = 0
    inode: str = ""
    target: str = ""
    """Where it points, if it is a symbolic link."""
    link: str = ""
    """Where the hard link is, if one could be made. The copy is beside it."""
    sample: int = 0

    @property
    def exists(self) -> bool:
        return self.mode != 0

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_special(self) -> bool:
        """Whether it is a device, a pipe or a socket."""
        return self.exists and not (self.is_file or self.is_folder or self.target)

    @property
    def copy(self) -> str:
        return self.link and f"{self.link}.copy"

    def looks_like(self, other: "Version") -> bool:
        """Compares all but the content. A folder's time is left out, since it follows what is in the folder."""
        if self.is_file:
            return (self.mode, self.size, self.mtime) == (other.mode, other.size, other.mtime)
        return (self.mode, self.target) == (other.mode, other.target)


ABSENT = Version()


def look(path: str) -> Version:
    """Returns what is at the path now. A symbolic link at its end is not followed."""
    try:
        status = os.lstat(path)
        target = os.readlink(path) if stat.S_ISLNK(status.st_mode) else ""
    except OSError:
        return ABSENT
    return Version(status.st_mode, status.st_size, status.st_mtime_ns, f"{status.st_dev}-{status.st_ino}", target)


def look_directly(path: str) -> Version:
    """Like `look`, but finds nothing where one of the path's folders has become a symbolic link."""
    folder = os.path.dirname(path)
    return look(path) if os.path.realpath(folder) == folder else ABSENT


def tree(path: str) -> Iterator[str]:
    """Yields the path and all that is under it, each folder before its contents."""
    yield path
    if look(path).is_folder:
        for folder, folders, files in os.walk(path):
            yield from (os.path.join(folder, name) for name in (*folders, *files))


def parents(path: str) -> Iterator[str]:
    while (parent := os.path.dirname(path)) != path:
        yield (path := parent)


def sample_of(path: str, size: int) -> int:
    """Returns a checksum of both ends of the first `size` bytes, which tells an append from a rewrite."""
    with open(path, "rb") as file:
        head = file.read(min(size, _SAMPLE))
        file.seek(max(size - _SAMPLE, 0))
        return zlib.crc32(head + file.read(min(size, _SAMPLE)))


def uncopied(version: Version) -> int:
    """Returns how many bytes, from the start, the copy lacks."""
    return version.size - look(version.copy).size


def holder_of(version: Version, path: str) -> str | None:
    """Returns a path to the file that this is a version of: its hard link, or `path`. None if it has none left."""
    if look(version.link).exists:
        return version.link
    now = look_directly(path)
    return path if now.is_file and (now.inode == version.inode or uncopied(version)) else None


def is_kept(version: Version, path: str) -> bool:
    """Whether the path can be given this version again."""
    if not version.is_file:
        return not version.is_special
    if not (needed := uncopied(version)):
        return True
    if (holder := holder_of(version, path)) is None:
        return False
    now = look(holder)
    if not look(version.copy).exists:
        return (now.size, now.mtime) == (version.size, version.mtime)
    try:
        return now.size >= needed and (needed < version.size or sample_of(holder, needed) == version.sample)
    except OSError:
        return False


def content(version: Version, path: str, start: int = 0) -> Iterator[bytes]:
    """Yields the bytes of a kept version, from `start` on."""
    if start < (needed := uncopied(version)):
        yield from _read(holder_of(version, path) or path, start, needed)
    if needed < version.size:
        yield from _read(version.copy, max(start - needed, 0), version.size - needed)


def has_content(file: str, version: Version) -> bool:
    """Whether the version's own file needs no rewriting, as far as its size and the copy can show."""
    if look(file).size != version.size:
        return False
    if (needed := uncopied(version)) == version.size:
        return True
    try:
        pairs = zip_longest(_read(file, needed, version.size), _read(version.copy, 0, version.size - needed))
        return all(ours == theirs for ours, theirs in pairs)
    except OSError:
        return False


def is_in_place(version: Version, path: str, now: Version) -> bool:
    """Whether `now`, which is at the path, is this version."""
    if not (version.is_file and version.looks_like(now)):
        return version.looks_like(now)
    link = look(version.link)
    return (not link.exists or link.inode == now.inode) and has_content(path, version)


def _read(path: str, start: int, end: int) -> Iterator[bytes]:
    with open(path, "rb") as file:
        file.seek(start)
        for at in range(start, end, _CHUNK):
            yield file.read(min(_CHUNK, end - at))
