"""Works out what a start changed, from its undo log and from listings, and what another program may have changed."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

from torchblame.driver.run.files.listing import Listing, listing_of
from torchblame.model.files.changes import ChangeKind, FileChange, outermost
from torchblame.model.files.log import Act, UndoLog
from torchblame.model.files.territory import Territory
from torchblame.model.files.versions import ABSENT, Version, is_in_place, look_directly, parents

_EDITED_BY_PEOPLE = (
    *(".py", ".ipynb", ".md", ".rst", ".toml", ".yaml", ".yml", ".sh", ".c", ".cpp", ".cu", ".h"),
    *(".swp", ".swo", ".swx", "~", "#", ".DS_Store"),
)


class Effect(NamedTuple):
    found: Version
    left: Version
    is_logged: bool
    """Whether the job was seen to make the change. Otherwise it is only known to have happened meanwhile."""
    is_appended: bool = False
    is_shared: bool = False
    """Whether another program has the file open for writing."""

    @property
    def is_real(self) -> bool:
        """Whether more changed than a folder's modification time."""
        return not (self.found.is_folder and self.found.looks_like(self.left))


def effects_of(
    log: UndoLog, starts: Collection[int] | None, before: Listing, territory: Territory
) -> dict[str, Effect]:
    """Returns the paths that differ from what the starts found, except those that another program evidently changed."""
    acts: dict[str, set[Act]] = defaultdict(set)
    for entry in log.entries:
        if entry.path in log.found and (starts is None or entry.start in starts):
            acts[entry.path].add(entry.act)
    effects = {}
    for path, done in acts.items():
        found, listed, left = log.found[path], before.version_of(path), look_directly(path)
        was_untouched = listed is None or listed.looks_like(found)
        if listed is not None and (not was_untouched or found.is_folder):
            found = listed
        if found.is_folder or not is_in_place(found, path, left):
            # An editor saves by replacing the file, and a folder is logged when its entries change.
            is_logged = Act.NAME in done or found.inode == left.inode
            effects[path] = Effect(found, left, is_logged, done - {Act.STAMP} == {Act.APPEND})

    after = listing_of(territory)
    foreign = before.foreign | after.foreign | log.temporary
    for path in (before.versions.keys() | after.versions.keys()) - acts.keys():
        was, now = before.version_of(path), after.version_of(path)
        if was is None or now is None or (was.looks_like(now) and (not was.is_folder or was.mtime == now.mtime)):
            continue
        folder = os.path.dirname(path)
        is_edited = path.endswith(_EDITED_BY_PEOPLE) and folder in before.complete and folder in after.complete
        if territory.has(path) and not (is_edited or was.is_special or now.is_special):
            # The job may have changed it under another of its names.
            is_twin = (twin := log.by_inode.get(was.inode, ABSENT)).is_file and twin.looks_like(was)
            effects[path] = Effect(twin if is_twin else was, now, is_logged=is_twin and now.inode == was.inode)

    if any(effect.left.is_file for effect in effects.values()):
        for path in _open_in_other_programs() & effects.keys():
            if effects[path].is_logged:
                effects[path] = effects[path]._replace(is_shared=True)
            else:
                foreign.add(path)
    return without(effects, foreign)


def without(effects: dict[str, Effect], foreign: Iterable[str]) -> dict[str, Effect]:
    """Drops the unlogged changes at these paths and under them, and each unlogged new folder that holds one."""
    gone = set(foreign)
    gone |= {up for path in gone for up in parents(path) if up in effects and not effects[up].found.exists}
    gone -= {path for path, effect in effects.items() if effect.is_logged}
    return {
        path: effect
        for path, effect in effects.items()
        if effect.is_logged or (path not in gone and gone.isdisjoint(parents(path)))
    }


def changes_in(effects: dict[str, Effect]) -> tuple[FileChange, ...]:
    return outermost(_change(path, effect) for path, effect in effects.items() if effect.is_real)


def _change(path: str, effect: Effect) -> FileChange:
    found, left = effect.found, effect.left
    name = path.encode(errors="replace").decode() + ("/" if (left if left.exists else found).is_folder else "")
    if not (found.exists and left.exists):
        return FileChange(name, ChangeKind.CREATED if left.exists else ChangeKind.REMOVED)
    has_grown = effect.is_appended and left.size > found.size
    return FileChange(name, ChangeKind.APPENDED if has_grown else ChangeKind.CHANGED)


def _open_in_other_programs() -> set[str]:
    """Returns the files that processes other than the job's have open for writing."""
    import psutil  # The job's process imports this module too, and must not wait for it.

    from torchblame.driver.run.processes.reaper import MARK_VARIABLE

    paths: set[str] = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.environ().get(MARK_VARIABLE) in (None, os.environ.get(MARK_VARIABLE)):
                paths.update(file.path for file in process.open_files() if getattr(file, "mode", "w") != "r")
    return paths
