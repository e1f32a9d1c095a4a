"""Gives paths the versions that they had. If it is killed midway, it can be done again."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress

from torchblame.debug_log import swallowed
from torchblame.model.files.log import Act, UndoLog, has_room
from torchblame.model.files.territory import is_for_temporary_files
from torchblame.model.files.versions import (
    Version,
    content,
    has_content,
    holder_of,
    is_in_place,
    is_kept,
    look,
    look_directly,
    parents,
    tree,
    uncopied,
)

OnDestroy = Callable[[str], None]
"""Is called with each file and link before it is destroyed, and prevents that by raising OSError."""


def restore(versions: dict[str, Version], before_destroying: OnDestroy = lambda _: None) -> list[str]:
    """Gives each path its version, and returns the paths for which that failed."""
    failed = []
    for path, version in sorted(versions.items()):  # A folder comes before its contents.
        try:
            _put(path, version, before_destroying)
        except OSError:
            swallowed("restoring a file")
            failed.append(path)
    for path, version in sorted(versions.items(), reverse=True):
        if version.is_folder and look_directly(path).is_folder:
            with suppress(OSError):  # It may be somebody else's folder.
                _stamp(path, version)
    return failed


def write_out(version: Version, path: str, destination: str) -> None:
    """Makes a new file or link out of a version that `path` had."""
    if version.target:
        os.symlink(version.target, destination)
    else:
        with open(destination, "xb") as file:
            file.writelines(content(version, path))
    _stamp(destination, version)


def keep_before_restoring(versions: dict[str, Version], log: UndoLog) -> list[str]:
    """Logs all that `restore` would destroy, and returns the paths for which that failed."""
    failed = []
    for path, version in sorted(versions.items()):
        try:
            if not all(log.keep(*step) for step in _steps(path, version)):
                failed.append(path)
        except OSError:
            swallowed("keeping a file before restoring it")
            failed.append(path)
    return failed


def too_large_to_keep(versions: dict[str, Version], folder: str) -> list[str]:
    """Returns the paths for which `keep_before_restoring` would find no room in `folder`."""
    device, total, paths = os.stat(folder).st_dev, 0, []
    for path, version in sorted(versions.items()):
        size = 0
        for name, act, unchanged in _steps(path, version):
            if act is not Act.STAMP and (now := look(name)).is_file:
                can_link = os.lstat(name).st_dev == device
                size += now.size if not can_link else now.size - unchanged if act is Act.WRITE else 0
        if has_room(folder, total + size):
            total += size
        else:
            paths.append(path)
    return paths


def _steps(path: str, version: Version) -> Iterator[tuple[str, Act, int]]:
    """Yields the changes that restoring the path makes, as arguments for `UndoLog.keep`."""
    now = look_directly(path)
    holder = holder_of(version, path) if version.is_file else None
    if version.is_folder and now.is_folder:
        yield path, Act.STAMP, 0
    elif look_directly(folder := os.path.dirname(path)).is_folder:
        if not is_for_temporary_files(folder):
            yield folder, Act.STAMP, 0
        if holder and look(holder).inode == now.inode:
            yield path, Act.STAMP, 0
        else:
            yield from ((name, Act.NAME, 0) for name in tree(path))
    if holder and (holder == path or os.lstat(holder).st_nlink > 1):
        yield holder, Act.STAMP if has_content(holder, version) else Act.WRITE, uncopied(version)


def _put(path: str, version: Version, before_destroying: OnDestroy) -> None:
    now = look_directly(path)
    if version.is_folder and now.is_folder:
        with suppress(OSError):
            _allow(path, stat.S_IRWXU)
        return
    if is_in_place(version, path, now):
        return
    if not is_kept(version, path) or not look_directly(os.path.dirname(path)).is_folder:
        raise FileNotFoundError(path)
    holder = holder_of(version, path) if version.is_file else None
    stays = holder is not None and look(holder).inode == now.inode
    if not stays:
        _remove(path, before_destroying)
    if version.is_folder:
        os.mkdir(path)
    elif holder:
        if not has_content(holder, version):
            if stays:
                before_destroying(path)
            _rewrite(holder, version)
        _stamp(holder, version)
        if not stays:
            os.link(holder, path)
    elif version.exists:
        write_out(version, path, path)


def _rewrite(file: str, version: Version) -> None:
    """Restores the content in place, so that the file keeps its owner, its attributes and its other names."""
    _allow(file, stat.S_IRUSR | stat.S_IWUSR)
    os.truncate(file, start := uncopied(version))
    with open(file, "ab") as opened:
        opened.writelines(content(version, file, start))


def _remove(path: str, before_destroying: OnDestroy) -> None:
    if (now := look(path)).is_folder:
        _allow(path, stat.S_IRWXU)
        for name in os.listdir(path):
            _remove(os.path.join(path, name), before_destroying)
        os.rmdir(path)
    elif now.exists:
        before_destroying(path)
        with suppress(FileNotFoundError):
            os.unlink(path)


def _allow(path: str, bits: int) -> None:
    if (mode := look(path).mode) & bits != bits:
        os.chmod(path, stat.S_IMODE(mode) | bits)


def _stamp(path: str, version: Version) -> None:
    if not version.target and look(path).mode != version.mode:
        os.chmod(path, stat.S_IMODE(version.mode))
    if look(path).mtime != version.mtime:
        os.utime(path, ns=(os.lstat(path).st_atime_ns, version.mtime), follow_symlinks=False)


def outside(versions: dict[str, Version], paths: set[str]) -> dict[str, Version]:
    """Leaves out these paths, what is under them, and each folder that could not be removed without them."""
    gone = paths | {up for path in paths for up in parents(path) if up in versions and not versions[up].is_folder}
    return {path: version for path, version in versions.items() if path not in gone and paths.isdisjoint(parents(path))}
