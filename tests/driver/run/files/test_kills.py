"""torchblame is killed while the user's files are in the earlier state."""

import fcntl
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from torchblame.driver.run.folder import Folder, claimed

DRIVER = """
import os, subprocess, sys
from pathlib import Path
from torchblame.driver.run.files import UsersFiles
from torchblame.driver.run.folder import claimed
from torchblame.driver.run.processes.reaper import reaping

with claimed(Path("torchblame-out")) as folder, reaping(folder.scratch) as (mark, _):
    files = UsersFiles(folder, ".")
    for name in ("first", "second"):
        start = files.begin()
        subprocess.run([sys.executable, "-c", sys.argv[1], start.log, name], env=os.environ | mark)
        files.end(start)
"""
JOB = """
os.mkdir("results")
for name in ("model.bin", "results/scores"):
    Path(name).write_text(sys.argv[2])
if sys.argv[2] == "second":
    os.remove("checkpoint")
    print(flush=True)
    signal.pause()
"""


@pytest.fixture
def driver(place):
    """A search in the middle of its second start."""
    place.fill({"model.bin": "old", "checkpoint": "old"})
    with subprocess.Popen([sys.executable, "-c", DRIVER, place.prelude + JOB], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield psutil.Process(process.pid)


def kill_with_its_reaper(driver):
    family = [driver, *driver.children(recursive=True)]
    for process in family:
        process.suspend()
    for process in family:
        process.kill()
    driver.wait()


def contents():
    return [Path(name).read_text() for name in ("model.bin", "results/scores", "checkpoint")]


def test_the_reaper_puts_the_files_back(place, driver):
    driver.kill()
    with Folder(place.out).reaper_lock.open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
    assert (contents(), place.kept()) == (["first", "first", "old"], [])


def test_without_the_reaper_the_next_command_does_and_saves_what_may_be_newer_work(place, driver, capsys):
    kill_with_its_reaper(driver)
    Path("model.bin").write_text("newer")
    with claimed(place.out):
        assert contents() == ["first", "first", "old"]
    assert "newer" in place.kept()
    assert "Your files are now as the job's first run left them" in capsys.readouterr().err


def test_a_copy_of_the_output_folder_does_not_touch_the_files(place, driver, capsys):
    kill_with_its_reaper(driver)
    with claimed(shutil.copytree(place.out, place.other / "out")):
        assert Path("model.bin").read_text() == "second"
    assert "The files that it kept are in" in capsys.readouterr().err
