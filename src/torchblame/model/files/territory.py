"""Tells the user's files from caches, devices and torchblame's own."""

import fcntl
import os
import sys
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from torchblame.model.files.versions import parents
from torchblame.model.programs import capture
from torchblame.model.protocol.places import CACHE_VARIABLE
from torchblame.model.results import EARLIER, GRAPHS, KEPT, RESULTS, STATE

_SYSTEM = ("/dev", "/proc", "/sys")
_CACHES = ("~/.cache", "~/Library/Caches", "~/.triton", "~/.nv")
_CACHE_VARIABLES = (
    *(CACHE_VARIABLE, "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TORCH_HOME", "CUDA_CACHE_PATH", "XDG_CACHE_HOME"),
    *("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "PYTHONPYCACHEPREFIX"),
)
_NAMES = {STATE, "__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis", ".locks"}
_PREFIXES = ("torchinductor_", "pytest-of-", "pytest-cache-files-", ".nfs")
_real = lru_cache(maxsize=256)(os.path.realpath)


class Territory(NamedTuple):
    """Which files count as the user's. Its own paths, and those passed to its methods, must be real paths."""

    cwd: str
    out: str = ""
    streams: tuple[str, ...] = ()
    """Where torchblame's own output goes."""

    def has(self, path: str) -> bool:
        """Whether the path is the user's. That includes a cache or output folder that holds the working directory."""
        if path in self.streams or path.endswith(".lock"):
            return False
        names = path[len(os.path.commonpath([path, self.cwd])) :].split("/")
        if any(name in _NAMES or name.startswith(_PREFIXES) for name in names):
            return False
        return not any(is_under(path, root) and not is_under(self.cwd, root) for root in self._excluded_roots())

    def is_for_scratch_logs(self, path: str) -> bool:
        """Whether the path is in the temporary folder, away from the job. What is appended there is never cut back.

        Such a log is as likely to be shared with other programs, or to be somebody's record of the job's starts.
        """
        return not is_under(path, self.cwd) and any(map(is_for_temporary_files, parents(path)))

    @property
    def is_crowded(self) -> bool:
        """Whether the working directory is one in which many programs write."""
        return self.cwd in ("/", _real(os.path.expanduser("~"))) or is_for_temporary_files(self.cwd)

    def _excluded_roots(self) -> list[str]:
        # The job may choose its caches as it runs.
        caches = [*_CACHES, *filter(None, map(os.environ.get, _CACHE_VARIABLES))]
        roots = [*_SYSTEM, *(_real(os.path.abspath(os.path.expanduser(cache))) for cache in caches)]
        if self.out and is_under(self.cwd, self.out):
            return roots + [os.path.join(self.out, name) for name in (*RESULTS, GRAPHS, EARLIER, KEPT, capture.FOLDER)]
        return [*roots, self.out] if self.out else roots


def is_under(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def is_for_temporary_files(folder: str) -> bool:
    """Whether it is a system temporary folder. `tempfile.gettempdir` would cache a choice the job may yet change."""
    chosen = filter(None, map(os.environ.get, ("TMPDIR", "TEMP", "TMP")))
    return folder in map(_real, (*chosen, "/tmp", "/var/tmp"))


def path_of(descriptor: int) -> str:
    """Returns the real path of an open file or folder, or "" if it has none."""
    with suppress(OSError):
        if sys.platform == "darwin":
            path = os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
        else:
            path = os.readlink(f"/proc/self/fd/{descriptor}")
        if os.path.isabs(path) and os.path.lexists(path):
            return path
    return ""
