"""Random file operations over several starts, some killed midway, with the tree compared byte for byte."""

import os
import random
import signal
import sys

import pytest

from torchblame.driver.run.files import UsersFiles, recover
from torchblame.model.files import log

NAMES = ["a", "b", "c", "d", "d/a", "d/b", "d/e", "d/e/a", "e", "e/a", "../other/a", "../other/d", "../other/d/a"]
OPERATIONS = [
    "Path({a!r}).write_text({text!r})",
    "Path({a!r}).write_text({text!r})",
    "with open({a!r}, 'a') as file: file.write({text!r})",
    "with open({a!r}, 'r+') as file: file.write({text!r})",
    "os.truncate({a!r}, 2)",
    "os.remove({a!r})",
    "os.rmdir({a!r})",
    "os.makedirs({a!r})",
    "shutil.rmtree({a!r})",
    "os.replace({a!r}, {b!r})",
    "os.replace({a!r}, {b!r})",
    "shutil.copy2({a!r}, {b!r})",
    "os.link({a!r}, {b!r}, follow_symlinks=False)",
    "os.symlink(os.path.abspath({a!r}), {b!r})",
    "os.chmod({a!r}, {mode})",
    "os.utime({a!r}, (5, {mode}))",
]
NO_LINKS = """
from torchblame.model.files import log
link = os.link
def refuse(source, target, **options):
    if ".torchblame" in target:
        raise OSError("another file system")
    link(source, target, **options)
os.link = refuse
log._SMALL = 0
"""


def script(chance, operations):
    lines = []
    for _ in range(chance.randrange(5, 40)):
        a, b = chance.sample(NAMES, 2)
        text, mode = str(chance.random())[: chance.choice([4, 4, 12])], chance.choice([0o700, 0o750, 0o755])
        lines.append(f"with contextlib.suppress(OSError):\n {chance.choice(operations).format(**locals())}\n")
    return "".join(lines)


def killed_at(step):
    """Dies at the n-th audited event, which may be in the middle of writing the log."""
    return f"""
steps = iter(range({step}, -1, -1))
sys.addaudithook(lambda event, args: next(steps, 1) or os.kill(os.getpid(), signal.SIGKILL))
"""


def until_killed(step, *actions):
    """Does the driver's work in a fork, which dies at the n-th audited event."""
    if not (child := os.fork()):
        try:
            exec(killed_at(step), {"os": os, "signal": signal, "sys": sys})
            for action in actions:
                action()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) in (0, -9)


@pytest.mark.parametrize("seed", range(int(os.environ.get("TORCHBLAME_TEST_SEEDS", 12))))
def test_each_start_finds_what_the_first_found_and_the_end_is_what_the_first_left(place, folder, seed, monkeypatch):
    chance, setup, operations = random.Random(seed), "", OPERATIONS
    place.fill({name: name * 3 for name in ("a", "b", "d/a", "d/e/a", "../other/a", "../other/d/a")})
    if seed % 3:
        os.link("a", "d/b")
        os.symlink("d", "e")
    else:  # As if the output folder were on another file system, where hard links among the files are not kept.
        setup, operations = NO_LINKS, [each for each in OPERATIONS if "os.link" not in each]
        monkeypatch.setattr(os, "link", lambda *_: os.stat(""))
    if seed % 2:
        setup += "from torchblame.model.files import log; log._SMALL = 0\n"
        monkeypatch.setattr(log, "_SMALL", 0)
    files, found, left = UsersFiles(folder, "."), place.state(), None

    for number in range(4):
        assert files.obstacles() == ()
        start = files.begin()
        assert place.state() == found
        death = killed_at(chance.randrange(150)) if chance.random() < 0.4 else ""
        assert place.spawn(start, setup + death + script(chance, operations)).wait() in (0, -9)
        if number == 2:  # The driver is killed, and the search is resumed.
            assert recover(folder.originals, is_stale=False) == []
            assert place.state() == left
            files = UsersFiles(folder, ".", resume=True)
        else:
            left = left or place.state()
            files.end(start)

    assert files.close() == ()
    assert place.state() == left
    assert (files.notes(), place.kept()) == ((), [])

    for _ in range(3):  # The driver is killed in the middle of its own work, and then so is the reaper.
        files = UsersFiles(folder, ".", resume=True)
        until_killed(chance.randrange(250), files.begin, files.close)
        until_killed(chance.randrange(60), lambda: recover(folder.originals, is_stale=False))
        recover(folder.originals, is_stale=True)
        assert place.state() == left
