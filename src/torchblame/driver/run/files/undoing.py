"""Takes the files from how one start left them to how another found them, and back."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from torchblame.debug_log import swallowed
from torchblame.driver.run.files import store
from torchblame.driver.run.files.ahead import kept_ahead
from torchblame.driver.run.files.effects import Effect, effects_of, without
from torchblame.driver.run.files.listing import Listing
from torchblame.driver.run.files.rescue import rescue, rescue_folder
from torchblame.driver.run.files.restoring import keep_before_restoring, outside, restore, too_large_to_keep
from torchblame.model.files.changes import named
from torchblame.model.files.log import Act, UndoLog
from torchblame.model.files.territory import Territory, is_under
from torchblame.model.files.versions import Version, is_in_place, is_kept, look, look_directly, parents

_KEPT_FOR_RESUMING = 64 << 20


class Undoing:
    """Works on the logs in `folder` (see `store`), and remembers what the user must be told."""

    def __init__(self, folder: Path, territory: Territory) -> None:
        self.folder, self.territory = folder, territory
        self.first, self.rewound, self.ahead = folder / "first", folder / "rewound", folder / "ahead"
        self.unlike_found: set[str] = set()
        """The paths that are not as the first start found them."""
        self.unlike_left: set[str] = set()
        """The paths that will not be as the first start left them."""
        self._set_aside: set[str] = set()
        self._left_alone: set[str] = set()
        self._rescued: dict[str, str] = {}

    def notes(self) -> tuple[str, ...]:
        unknown = "changed while the job ran, perhaps by another program"
        notes = []
        if self._set_aside:
            names = _name_outermost(self._set_aside)
            notes.append(f"Set aside while the job was started again, and put back: {names} ({unknown}).")
        if self._left_alone:
            notes.append(f"Left as it is: {_name_outermost(self._left_alone)} ({unknown}).")
        if self._rescued:
            where = named([os.path.commonpath(list(self._rescued.values()))])
            notes.append(f"Other content of {_name_outermost(self._rescued)} has been saved in {where}.")
        return tuple(notes)

    def first_effects(self) -> dict[str, Effect]:
        return store.load(self.first / "effects", dict[str, Effect]) or {}

    def plan_rewind(self) -> tuple[dict[str, Version], set[str]]:
        """Returns the versions that the first start found, and the paths that cannot be restored to theirs."""
        effects = self.first_effects()
        edited = {path for path, effect in effects.items() if not effect.left.looks_like(look_directly(path))}
        effects = without(effects, edited)
        versions = _versions(effects)
        stuck = {path for path, effect in effects.items() if effect.is_shared or not is_kept(effect.found, path)}
        stuck |= edited & effects.keys()
        if self.territory.is_crowded:
            stuck |= _unexplained(effects)
        stuck.update(too_large_to_keep(outside(versions, stuck), str(self.folder)))
        return outside(versions, stuck), stuck

    def rewind(self) -> None:
        """Brings the files to how the first start found them, and keeps what it left."""
        versions, stuck = self.plan_rewind()
        self.unlike_found |= stuck
        effects = self.first_effects()
        if not any(effects[path].is_real or effects[path].found.mtime != effects[path].left.mtime for path in versions):
            return
        self.rewound.mkdir(exist_ok=True)
        with UndoLog(str(self.rewound)).locked() as log:
            unkept = set(keep_before_restoring(versions, log))
        versions = outside(versions, unkept)
        self.unlike_found |= unkept | set(restore(versions))
        store.save(self.rewound / "placed", {path: look_directly(path) for path in {*log.found, *versions}})
        self._set_aside = _unexplained(effects) & versions.keys()

    def effects(self, log: UndoLog, starts: Collection[int] | None) -> dict[str, Effect]:
        """Returns what later starts changed. An unlogged change counts only with some evidence that the job made it."""
        return self._attributed(log, starts)[0]

    def _attributed(self, log: UndoLog, starts: Collection[int] | None) -> tuple[dict[str, Effect], dict[str, Effect]]:
        """Splits the changes into those that count as the job's, and those whose author is in doubt."""
        listing = store.load(Path(log.folder, "listing"), Listing)
        effects = effects_of(log, starts, listing, self.territory) if listing else {}
        effects = {path: each._replace(found=kept_ahead(each.found, str(self.ahead))) for path, each in effects.items()}
        ran_programs = any(entry.act is Act.PROGRAM for entry in log.entries) and not self.territory.is_crowded
        made = _made_folders(effects)
        first = {} if self.territory.is_crowded else self.first_effects()
        patterns = {_without_numbers(path) for path, each in first.items() if each.is_real and not each.is_logged}
        familiar = {path for path in effects if _without_numbers(path) in patterns}
        made |= {path for path in familiar if not effects[path].found.exists}
        logged = {entry.path for entry in log.entries}
        doubtful = {
            path: effect
            for path, effect in effects.items()
            if effect.is_shared
            or not (effect.is_logged or not effect.is_real or ran_programs or path in logged or path in familiar)
            if made.isdisjoint(parents(path))
        }
        return {path: effect for path, effect in effects.items() if path not in doubtful}, doubtful

    def undo(self, log: UndoLog, starts: Collection[int] | None, *, is_stale: bool = False) -> dict[str, Effect]:
        """Undoes what later starts changed, and returns that. In a stale log, any change may be the user's own."""
        effects, doubtful = self._attributed(log, starts)
        if is_stale:
            effects, doubtful = {path: effect for path, effect in effects.items() if effect.is_logged}, {}
        for path, effect in doubtful.items():
            self._left_alone.add(path)
            if effect.found.exists:
                self.unlike_found.add(path)
                try:
                    self._rescue(effect.found, path)
                except OSError:
                    swallowed("saving the old content of a file")
        made, placed = _made_folders(effects), store.load(self.rewound / "placed", dict[str, Version]) or {}

        def before_destroying(path: str) -> None:
            if path in effects and effects[path].is_logged:
                is_the_jobs = True
            else:  # Native code fills the job's own folders alike in every start.
                is_the_jobs = not self.territory.has(path) or (path in placed and bool(made & {*parents(path)}))
            if is_stale or not is_the_jobs:
                self._rescue(look(path), path)

        failed = restore(_versions(effects), before_destroying)
        self.unlike_found.update(failed)
        self.unlike_left.update(path for path in failed if path not in placed)
        if placed and failed:
            store.save(self.rewound / "placed", placed | {path: look_directly(path) for path in failed})
        self._rescue_all({path: effects[path].found for path in failed}, Path(log.folder))
        return effects

    def put_back(self, *, is_stale: bool = False) -> None:
        """Brings the files to how the first start left them, and removes all that resuming does not need."""
        for later in self.folder.glob("later-*"):
            with UndoLog(str(later)).locked() as log:
                self.undo(log, None, is_stale=is_stale)
            store.discard(later)
        if self.rewound.exists():
            self._wind_forward()
        store.discard(self.ahead)
        self._shrink_first()

    def _wind_forward(self) -> None:
        """Undoes `rewind`, but leaves alone the files that were edited since."""
        with UndoLog(str(self.rewound)).locked() as log:
            versions = log.found
        placed = store.load(self.rewound / "placed", dict[str, Version]) or {}
        found = {path: effect.found for path, effect in self.first_effects().items()}
        # A file that is not as it was placed has been edited. Once winding is under way, it may be half written.
        edited = {
            path
            for path, version in versions.items()
            if path in placed and self.territory.has(path) and (now := look_directly(path)).exists
            if not (now.looks_like(placed[path]) or now.is_folder or is_in_place(version, path, now))
        }
        (self.rewound / "placed").unlink(missing_ok=True)
        expected = {path for path, version in (placed or found).items() if version.looks_like(look_directly(path))}

        def before_destroying(path: str) -> None:
            if path not in expected and self.territory.has(path):
                self._rescue(look(path), path)

        # A file that was edited in place shares its content with the version that it is to be spared from.
        spared = {look(path).inode for path in edited}
        wanted = {path: version for path, version in outside(versions, edited).items() if version.inode not in spared}
        missed = {*restore(wanted, before_destroying), *(versions.keys() - wanted.keys())}
        missed = {path for path in missed if not is_under(path, str(self.folder))}
        self._left_alone |= edited
        self.unlike_left |= missed
        self._rescue_all({path: versions[path] for path in missed}, self.rewound)
        store.discard(self.rewound)

    def _shrink_first(self) -> None:
        """Unlinks what is still among the user's files, and keeps the other originals only if they are small."""
        if not (self.first / "effects").exists():
            store.discard(self.first)
        effects = self.first_effects()
        needed = {effect.found.copy for effect in effects.values()}
        needed |= {each.found.link for path, each in effects.items() if look(path).inode != each.found.inode}
        kept = [str(file) for file in self.first.glob("[0-9]*")]
        if sum(look(file).size for file in kept if file in needed) > _KEPT_FOR_RESUMING:
            needed = {file for file in needed if file.endswith(".copy") and not look(file).size}
        for file in set(kept) - needed:
            os.unlink(file)

    def _rescue(self, version: Version, path: str) -> None:
        if (version.is_file or version.target) and is_kept(version, path):
            self._rescued[path] = rescue(version, path, self.territory)

    def _rescue_all(self, versions: dict[str, Version], log: Path) -> None:
        try:
            for path, version in versions.items():
                self._rescue(version, path)
        except OSError:
            swallowed("saving files that could not be put back")
            self._rescued |= dict.fromkeys(versions, rescue_folder(str(log), self.territory))


def _versions(effects: dict[str, Effect]) -> dict[str, Version]:
    """Returns the versions that undo the effects. A folder gets its time back only if the job changed it."""
    holding = {os.path.dirname(path) for path, effect in effects.items() if effect.is_real}
    return {path: each.found for path, each in effects.items() if each.is_real or each.is_logged or path in holding}


def _made_folders(effects: dict[str, Effect]) -> set[str]:
    return {path for path, each in effects.items() if each.is_logged and each.left.is_folder and not each.found.exists}


def _unexplained(effects: dict[str, Effect]) -> set[str]:
    """Returns the paths of the unlogged changes, other than those in a folder that the job made."""
    made = _made_folders(effects)
    return {
        path for path, each in effects.items() if each.is_real and not each.is_logged and not made & {*parents(path)}
    }


def _without_numbers(path: str) -> str:
    """Returns the path with each number made 0, since it may be a time, a step or a process id."""
    return re.sub(r"\d+", "0", path)


def _name_outermost(paths: Collection[str]) -> str:
    return named(sorted(path for path in paths if not any(up in paths for up in parents(path))))
