"""A working directory with files in it, and real processes that change them."""

import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from torchblame.driver.run.files import UsersFiles
from torchblame.driver.run.folder import claimed
from torchblame.driver.run.processes.reaper import MARK_VARIABLE

PRELUDE = """
import contextlib, os, shutil, signal, subprocess, sys
from pathlib import Path
from torchblame.target.agent.originals import forbid_changes, keep_originals
from torchblame.model.files.territory import Territory
Territory.is_for_scratch_logs = lambda self, path: False  # `other` stands for any folder, though it is a temporary one.
lifetime = contextlib.ExitStack()
keep_originals(sys.argv[1], lifetime)
"""


class Place:
    """`work` is the working directory, which holds the output folder. `other` is beside it."""

    prelude = PRELUDE

    def __init__(self, root):
        self.root, self.work, self.other = root, root / "work", root / "other"
        self.out = self.work / "torchblame-out"
        self.out.mkdir(parents=True)
        self.other.mkdir()

    def fill(self, files):
        for name, content in files.items():
            (path := self.work / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content)
            os.utime(path, (1e9, 1e9))

    def state(self):
        """Each path's mode, time and content."""
        state = {}
        for path in self.root.rglob("*"):
            if not path.is_relative_to(self.out):
                status = path.lstat()
                if path.is_symlink():
                    state[str(path)] = os.readlink(path)
                else:
                    content = stat.S_ISREG(status.st_mode) and path.read_bytes()
                    state[str(path)] = status.st_mode, status.st_mtime_ns, content
        return state

    def spawn(self, start, code, **options):
        command = [sys.executable, "-c", PRELUDE + code, start.log]
        return subprocess.Popen(command, cwd=self.work, env={**os.environ, MARK_VARIABLE: "job"}, text=True, **options)

    def run(self, files, code, status=0, meanwhile=lambda: None):
        """Makes one whole start, and returns its changes."""
        start = files.begin()
        assert self.spawn(start, code).wait() == status
        meanwhile()
        return files.end(start)

    def kept(self):
        return sorted(path.read_text() for path in self.out.glob("kept/**/*") if path.is_file())


@pytest.fixture
def place(tmp_path, monkeypatch):
    place = Place(tmp_path.resolve())
    monkeypatch.chdir(place.work)
    return place


@pytest.fixture
def folder(place):
    with claimed(Path(place.out)) as folder:
        yield folder


@pytest.fixture
def files(place, folder):
    return UsersFiles(folder, str(place.work))
