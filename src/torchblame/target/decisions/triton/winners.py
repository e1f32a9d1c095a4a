"""The launch configurations that won autotuning in the job's first run. Timing is chance, so every probe takes these.

That run may have had its graphs from the cache, so it knows a kernel only by its source. A probe that generates the
same source files the winner under the kernel's nodes too, for the probes that regroup them.
"""

import hashlib
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchblame.debug_log import swallowing
from torchblame.target.decisions.triton.tuners import HEURISTICS, spelled
from torchblame.target.patching import Patch, patches, wrapped
from torchblame.target.ranks import rank_and_size


class Winners:
    """A folder that the processes of one diagnosis share. An entry belongs to the process that made it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._own = folder, set[Path]()

    def get(self, key: object) -> str | None:
        """Returns this rank's winner, or else another's, since a replay of one rank's call has no rank."""
        own = self._path(key)
        found = (path for path in [own, *sorted(own.parent.glob("rank*"))] if path.exists())
        return next((path.read_text(encoding="utf-8") for path in found), None)

    def put(self, key: object, winner: str) -> None:
        path = self._path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"draft{os.getpid()}")
        draft.write_text(winner, encoding="utf-8")
        with suppress(FileExistsError):
            (os.replace if path in self._own else os.link)(draft, path)
            self._own.add(path)
        draft.unlink(missing_ok=True)

    def _path(self, key: object) -> Path:
        rank, _ = rank_and_size() or (0, 1)
        return self._folder / hashlib.sha256(repr(key).encode()).hexdigest()[:24] / f"rank{rank}"


def source_key(function: Any, size_hints: object = None) -> tuple[str, object]:
    """Returns what tells one `@triton.jit` function's launches from others. Its name holds a counter."""
    return function.src.partition("(")[2], size_hints


@patches
def recording(winners: Winners) -> Iterator[Patch]:
    """Notes each configuration before it runs, since the process may not survive that."""
    settled: weakref.WeakSet[Any] = weakref.WeakSet()

    def note(tuner: Any, config: Any) -> None:
        with swallowing("noting a launch configuration"):
            winners.put(source_key(tuner.fn, tuner.size_hints), spelled(config))

    def note_if_chosen(tuner: Any) -> None:
        if len(configs := [each.config for each in tuner.launchers] or tuner.configs or []) == 1:
            note(tuner, configs[0])

    def bench(original: Callable[..., Any], tuner: Any, launcher: Any, *args: Any, **kwargs: Any) -> Any:
        note(tuner, launcher.config)
        return original(tuner, launcher, *args, **kwargs)

    def choose(original: Callable[..., Any], tuner: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(tuner, *args, **kwargs)
        note_if_chosen(tuner)
        return result

    def run(original: Callable[..., Any], tuner: Any, *args: Any, **kwargs: Any) -> Any:
        if tuner in settled:
            return original(tuner, *args, **kwargs)
        settled.add(tuner)
        note_if_chosen(tuner)
        return choose(original, tuner, *args, **kwargs)

    for method, around in (("bench", bench), ("autotune_to_one_config", choose), ("run", run)):
        yield wrapped(f"{HEURISTICS}:CachingAutotuner.{method}", around)
