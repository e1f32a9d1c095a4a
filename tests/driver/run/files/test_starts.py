"""What jobs do to files, and what other programs do meanwhile."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from torchblame.driver.run.files import UsersFiles, starts, undoing
from torchblame.model.files.changes import ChangeKind, FileChange, summary

TRAINING = """
assert sorted(os.listdir()) == ["finetuned", "metrics.csv", "model.bin", "torchblame-out"]
assert Path("model.bin").read_text() == "old model" and Path("metrics.csv").read_text() == "step\\n"
os.mkdir("results")
Path("results/scores").write_text(str(os.getpid()))
Path("latest.tmp").write_text(str(os.getpid()))
os.replace("latest.tmp", "latest.pt")
Path("model.bin").write_text(str(os.getpid()))
print(os.getpid(), file=open("metrics.csv", "a"), flush=True)
shutil.rmtree("finetuned/checkpoint-4")
"""
BEFORE = {"finetuned/checkpoint-4/weights": "old weights", "metrics.csv": "step\n", "model.bin": "old model"}
NO_ROOM = "from torchblame.model.files import log; log.has_room = lambda folder, size: size == 0\n"


def natively(name, text):
    """Code that writes a file where no hook sees it."""
    return f"""
import ctypes
libc = ctypes.CDLL(None)
os.write(libc.creat({name!r}.encode(), 0o644), {text!r}.encode())
"""


def test_a_job_that_dies_of_a_signal_finds_its_files_again_and_leaves_them_as_the_first_start_did(place, files):
    place.fill(BEFORE)
    job = TRAINING + "os.kill(os.getpid(), signal.SIGKILL)"
    changes = place.run(files, job, -9)
    assert summary(changes) == (
        "created latest.pt and results/; changed model.bin; appended to metrics.csv; removed finetuned/checkpoint-4/"
    )
    left = place.state()
    for _ in range(2):
        assert files.obstacles() == ()
        assert place.run(files, job, -9) == changes
    assert (files.close(), files.close(), files.notes()) == ((), (), ())
    assert place.state() == left
    assert [os.stat(name).st_nlink for name in ("model.bin", "metrics.csv", "latest.pt")] == [1, 1, 1]


def test_the_changes_of_a_start_that_is_still_alive_show_and_stand_in_the_way_of_another(place, files):
    start = files.begin()
    job = place.spawn(start, "os.mkdir('results'); print(); input()", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    job.stdout.readline()
    assert files.changes(start) == (FileChange(f"{place.work}/results/", ChangeKind.CREATED),)
    assert files.obstacles() == (f"{place.work}/results",)
    job.communicate("\n")
    files.end(start)
    assert files.obstacles() == ()


def test_housekeeping_is_not_a_change(place, files, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(place.other))
    monkeypatch.setenv("HF_HOME", str(place.root / "hub"))
    place.fill({"data/x": "x", "module.py": ""})
    job = """
import tempfile, module
sys.dont_write_bytecode = False
Path(tempfile.mkdtemp(), "socket").touch()
tempfile.NamedTemporaryFile(dir=".").close()
os.makedirs("data", exist_ok=True)
open("data/x", "a").close()
for name in ("__pycache__/a", "../hub/model", "../torchinductor_me/kernel", "torchblame-out/x", "run.lock", os.devnull):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("x")
"""
    assert place.run(files, job) == place.run(files, job) == ()
    assert (files.close(), files.notes()) == ((), ())
    assert (place.root / "hub/model").exists()


def test_an_output_folder_that_is_the_working_directory_hides_nothing(place, folder):
    files = UsersFiles(folder, str(place.out))
    job = "Path('torchblame-out/latest.pt').touch(exist_ok=False); Path('torchblame-out/report.html').touch()"
    assert place.run(files, job) == place.run(files, job) == (FileChange(f"{place.out}/latest.pt", ChangeKind.CREATED),)


def test_ranks_and_their_forks_share_the_log(place, files):
    place.fill({f"shard-{number}": "old" for number in range(30)})
    job = """
child = os.fork()
for number in range(30):
    Path(f"shard-{number}").write_text(str(os.getpid()))
os.waitpid(child, 0) if child else os._exit(0)
"""
    found, start = place.state(), files.begin()
    assert [rank.wait() for rank in [place.spawn(start, job) for _ in range(2)]] == [0, 0]
    assert len(files.end(start)) == 30
    files.begin()
    assert place.state() == found


def test_starts_that_overlap_are_undone_once_none_of_them_is_writing(place, files):
    place.fill({"model.bin": "old"})
    place.run(files, "")
    found, (idle, one, two) = place.state(), [files.begin() for _ in range(3)]
    for start in (one, two):
        assert place.spawn(start, "Path('model.bin').write_text(str(os.getpid()))").wait() == 0
    assert summary(files.end(one)) == summary(files.end(two)) == "changed model.bin"
    assert place.state() == found
    assert files.end(idle) == ()


def test_a_database_is_put_back(place, files):
    with closing(sqlite3.connect(place.other / "runs.db")) as database:
        database.execute("create table runs (id)")
    job = """
import sqlite3
database = sqlite3.connect("../other/runs.db", isolation_level=None)
database.execute("pragma journal_mode=wal")
assert not database.execute("select * from runs").fetchall()
database.execute("insert into runs values (1)")
os._exit(0)
"""
    place.run(files, job)
    left = place.state()
    place.run(files, job)
    assert files.close() == ()
    assert place.state() == left


@pytest.mark.parametrize(
    "job", ["os.link('../other/data', 'alias'); Path('alias').write_text('new')", "os.utime('../other', (5, 5))"]
)
def test_an_indirect_change_is_undone(place, files, job):
    place.fill({"../other/data": "old"})
    found = place.state()
    place.run(files, job)
    files.begin()
    assert place.state() == found


def test_a_name_that_is_not_unicode_is_handled(place, files):
    job = r"open(b'caf\xe9', 'x').close()"
    assert summary(place.run(files, job)) == summary(place.run(files, job)) == "created caf?"


def test_a_file_that_native_code_creates_is_set_aside_and_put_back(place, files):
    job = "assert not os.path.exists('table-1.h5')\n" + natively("table-1.h5", "rows")
    assert summary(place.run(files, job)) == "created table-1.h5"
    left = place.state()
    assert files.obstacles() == ()
    for _ in range(2):
        place.run(files, job + natively("table-2.h5", "more rows"))
    assert files.close() == ()
    assert place.state() == left
    assert place.kept() == ["more rows", "rows"]
    assert "Set aside while the job was started again, and put back: table-1.h5" in files.notes()[0]


def test_in_the_home_folder_a_new_file_of_unknown_author_is_never_moved(place, files, monkeypatch):
    monkeypatch.setenv("HOME", str(place.work))
    place.run(files, "", meanwhile=lambda: place.fill({"download": "theirs"}))
    assert files.obstacles() == (f"{place.work}/download",)
    place.run(files, "os.system('true')", meanwhile=lambda: place.fill({"another": "theirs"}))
    assert Path("download").read_text() == Path("another").read_text() == "theirs"


def test_read_only_files_and_folders_are_put_back(place, files):
    place.fill({"frozen/weights": "old"})
    job = """
os.makedirs("release/inner")
for name in ("frozen/weights", "frozen/new", "release/inner/weights"):
    Path(name).write_text(str(os.getpid()))
    os.chmod(name, 0o444)
for name in ("frozen", "release/inner", "release"):
    os.chmod(name, 0o555)
"""
    place.run(files, job)
    left = place.state()
    place.run(files, job)
    assert files.close() == ()
    assert place.state() == left


def test_the_file_that_takes_our_own_output_is_not_the_jobs(place, folder, capfd):
    with capfd.disabled(), open("log.txt", "w") as log:
        usual = os.dup(2)
        os.dup2(log.fileno(), 2)
        files = UsersFiles(folder, ".")
        os.dup2(usual, 2)
        os.close(usual)
    assert place.run(files, "", meanwhile=lambda: place.fill({"log.txt": "progress"})) == ()


def test_a_file_that_the_first_start_overwrites_unseen_is_an_obstacle_and_still_ends_as_it_was_left(place, files):
    place.fill({"table.h5": "old"})
    place.run(files, natively("table.h5", "first"))
    left = place.state()
    assert files.obstacles() == (f"{place.work}/table.h5",)
    place.run(files, natively("table.h5", "second"))
    assert files.close() == ()
    assert place.state() == left


def test_what_a_later_start_destroys_through_another_program_was_kept_ahead(place, files):
    place.fill({"old/config.yaml": "small", "notes.txt": "notes"})
    Path("old/weights").write_bytes(bytes(17 << 20))
    place.run(files, "")
    left = place.state()
    changes = place.run(files, "os.system('rm -r old; echo job > notes.txt')")
    assert summary(changes) == "changed notes.txt; removed old/"
    assert (files.obstacles(), files.close()) == ((), ())
    assert place.state() == left
    assert place.kept() == ["job\n"]


def test_an_original_that_is_too_large_to_copy_does_not_hinder_the_first_start(place, files, monkeypatch):
    monkeypatch.setattr(starts, "FIRST_BUDGET", 0)
    for name in ("overwritten", "removed", "appended"):
        Path(name).write_bytes(bytes(2 << 20))
    place.run(files, "Path('overwritten').write_text('new'); os.remove('removed'); open('appended', 'a').write('x')")
    assert Path("overwritten").read_text() == "new"
    assert files.obstacles() == (f"{place.work}/overwritten",)


def test_a_large_file_that_is_opened_to_append_and_then_rewritten_is_an_obstacle(place, files):
    Path("log").write_bytes(bytes(2 << 20))
    place.run(files, "with open('log', 'a') as log: log.truncate(0); log.write('x' * (3 << 20))")
    assert files.obstacles() == (f"{place.work}/log",)


def test_a_later_start_may_not_destroy_what_there_is_no_room_to_keep_until_that_is_allowed(place, files):
    place.fill({"../other/model.bin": "old"})
    model, job = place.other / "model.bin", NO_ROOM + "Path('../other/model.bin').write_text('new')"
    place.run(files, "")
    start = files.begin()
    assert "no room to keep the original" in place.spawn(start, job, stderr=subprocess.PIPE).communicate()[1]
    assert files.end(start) == ()
    assert start.refused == files.obstacles() == (str(model),)
    assert model.read_text() == "old"
    place.run(files, job)
    assert files.close() == (str(model),)


def test_what_an_editor_or_another_job_writes_during_the_first_start_is_left_alone(place, files):
    place.fill({"train.py": "old"})
    os.mkdir("theirs")
    writer = "log = open('theirs/log', 'w'); print(flush=True); input()"
    start = files.begin()
    with subprocess.Popen([sys.executable, "-c", writer], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        place.fill({"train.py": "edited", ".train.py.swp": "swap", "other-out/.torchblame/lock": ""})
        assert files.end(start) == ()
        other.communicate(b"\n")
    state = place.state()
    assert files.obstacles() == ()
    files.begin()
    assert place.state() == state


def test_a_change_of_unknown_author_during_a_later_start_stays_and_the_old_content_is_saved(place, files):
    place.fill({"notes.txt": "old"})
    place.run(files, "")
    assert place.run(files, "", meanwhile=lambda: place.fill({"notes.txt": "edited", "new.txt": "new"})) == ()
    assert files.obstacles() == (f"{place.work}/notes.txt",)
    assert files.close() == ()
    assert (Path("notes.txt").read_text(), Path("new.txt").read_text(), place.kept()) == ("edited", "new", ["old"])
    assert files.notes() == (
        "Left as it is: new.txt and notes.txt (changed while the job ran, perhaps by another program).",
        "Other content of notes.txt has been saved in torchblame-out/kept/1/notes.txt.",
    )


def test_a_file_of_the_jobs_that_is_edited_after_the_first_start_is_an_obstacle_and_stays(place, files):
    place.run(files, "os.mkdir('results'); Path('results/scores').write_text('first')")
    Path("results/scores").write_text("edited")
    assert files.obstacles() == (f"{place.work}/results/scores",)
    files.begin()
    assert Path("results/scores").read_text() == "edited"


@pytest.mark.parametrize("before", [{}, {"config": "old"}])
def test_a_file_that_is_edited_in_the_earlier_state_stays_and_the_first_starts_is_saved(place, files, before):
    place.fill(before)
    place.run(files, "Path('config').write_text('first')")
    place.run(files, "")
    Path("config").write_text("edited")
    assert files.close() == (f"{place.work}/config",)
    assert (Path("config").read_text(), place.kept()) == ("edited", ["first"])


def test_a_file_that_is_put_into_a_later_starts_folder_is_not_removed_with_it(place, files):
    place.run(files, "os.mkdir('results')")
    place.run(files, "os.mkdir('results')", meanwhile=lambda: place.fill({"results/notes": "mine"}))
    assert place.kept() == ["mine"]


def test_resuming_rewinds_again_if_the_originals_were_small_enough_to_keep(place, folder, files, monkeypatch):
    place.fill(BEFORE)
    changes = place.run(files, TRAINING)
    left = place.state()
    files.close()
    resumed = UsersFiles(folder, ".", resume=True)
    assert (resumed.first_changes(), resumed.obstacles()) == (changes, ())
    place.run(resumed, TRAINING)
    monkeypatch.setattr(undoing, "_KEPT_FOR_RESUMING", 0)
    assert resumed.close() == ()
    assert place.state() == left
    obstacles = UsersFiles(folder, ".", resume=True).obstacles()
    assert {os.path.basename(path) for path in obstacles} == {"weights", "metrics.csv", "model.bin"}
    assert UsersFiles(folder, ".").obstacles() == ()
    assert [path.name for path in folder.originals.iterdir()] == ["territory"]


@pytest.mark.parametrize(
    "change",
    ["open('model.bin', 'w')", "open('new', 'a')", "os.mkdir('new')", "shutil.rmtree('finetuned')"],
)
def test_a_forbidden_change_ends_the_process_before_it_happens(place, files, change):
    place.fill(BEFORE)
    found = place.state()
    job = f"""
import tempfile
metrics = open("metrics.csv", "a")
forbid_changes(lambda: os._exit(7 if may_end else 1))
may_end = False
print("row", file=metrics, flush=True)
os.makedirs("finetuned", exist_ok=True)
with tempfile.TemporaryDirectory() as folder:
    Path(folder, "x").write_text(Path("model.bin").read_text())
may_end = True
{change}
"""
    assert place.run(files, job, 7) == ()
    assert place.state() == found


def test_the_native_writers_of_torch_and_safetensors_are_seen(place, files):
    pytest.importorskip("safetensors")
    names = ["saved", "scripted", "traced", "safe", "exported.pt2", "package"]
    place.fill({f"../other/{name}": "old" for name in names})
    job = """
import torch, torch.package, safetensors.torch
os.chdir("../other")
torch.save(torch.ones(1), "saved")
torch.jit.save(torch.jit.script(torch.nn.ReLU()), "scripted")
torch.jit.trace(torch.nn.ReLU(), torch.ones(1)).save("traced")
torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(1),)), "exported.pt2")
with torch.package.PackageExporter("package") as package:
    package.save_text("notes", "text", "")
safetensors.torch.save_file({"x": torch.ones(1)}, "safe")
"""
    found = place.state()
    assert set(place.run(files, job)) == {FileChange(str(place.other / name), ChangeKind.CHANGED) for name in names}
    files.begin()
    assert place.state() == found


def test_a_summary_is_short(place):
    changes = [FileChange(f"{place.work}/runs/{number}/", ChangeKind.CREATED) for number in range(9)]
    changes += [
        FileChange(f"{place.work}/runs/0/log", ChangeKind.CREATED),
        FileChange("/data/" + "x" * 200 + "\n", ChangeKind.REMOVED),
    ]
    assert summary(changes) == f"created runs/0/, runs/1/, runs/2/ and 6 more; removed ...{'x' * 56}?"
    assert summary([]) == ""
