"""Processes, the journal and the output folder, with a stand-in for torch."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from command_line import COMMAND, diagnosis_in, eventually, is_gone, start, torchblame, write

PYTHON = ["--", sys.executable]
RUN = ["run", "--culprit-only"]

# It marks its runs with folders, since writing files would make the probes take turns.
PAUSING = """
    import os, subprocess, sys, time
    from stand_in import compile_and_run

    os.mkdir(f"runs/{os.getpid()}")
    if len(os.listdir("runs")) > 5 and os.path.exists("pause"):
        escapee = subprocess.Popen(["sleep", "600"], start_new_session=True)
        os.mkdir(f"paused/{os.getpid()}"), os.mkdir(f"paused/{escapee.pid}")
        time.sleep(600)
    sys.exit(0 if compile_and_run(13) else 1)
"""


@pytest.fixture
def folder(tmp_path):
    place = tmp_path / "a földer"
    for name in ("runs", "paused"):
        (place / name).mkdir(parents=True)
    shutil.copy(Path(__file__).parents[1] / "stand_in.py", place)
    return place


def blamed(folder):
    return [culprit["name"] for culprit in diagnosis_in(folder)["culprits"]]


def paused(folder, *options):
    write(folder / "job.py", PAUSING)
    (folder / "pause").touch()
    process = start(*RUN, "--jobs", 1, *options, *PYTHON, "job.py", cwd=folder)
    eventually(lambda: len(os.listdir(folder / "paused")) == 2)
    return process


def all_gone(folder):
    return all(is_gone(int(pid)) for pid in os.listdir(folder / "paused"))


def test_a_diagnosis_and_its_two_commands(folder):
    result = torchblame(*RUN, "--timeout", "inf", *PYTHON, "stand_in.py", 7, cwd=folder)
    assert (result.returncode, blamed(folder)) == (1, ["op7"])
    assert "many times" in result.stderr
    assert "suspects left" in result.stderr
    assert "model.py:7   x = [bold]x?[2J" in result.stdout
    commands = [shlex.split(line)[2:] for line in result.stdout.splitlines() if "torchblame probe" in line]
    assert [torchblame(*command, cwd=folder).returncode for command in commands] == [1, 0]
    assert sorted(os.listdir(folder / "torchblame-out")) == [
        ".torchblame",
        "diagnosis.json",
        "failing-plan.json",
        "passing-plan.json",
        "report.html",
    ]


def test_progress_is_one_live_line_on_a_terminal(folder):
    ours, theirs = os.openpty()
    environment = os.environ | {"TERM": "xterm"}
    command = [*COMMAND, *RUN, *PYTHON, "stand_in.py", "7"]
    with subprocess.Popen(command, cwd=folder, stderr=theirs, stdout=subprocess.DEVNULL, env=environment):
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):
            while True:
                shown += terminal.read(4096)
    assert b"\x1b[2K" in shown
    assert b"probes]" not in shown


def test_decisions_are_listed_and_can_be_switched_by_hand(folder):
    listed = torchblame("decisions", *PYTHON, "stand_in.py", 7, cwd=folder)
    assert "lowering (20)" in listed.stdout
    assert "lowering:7\n" in listed.stdout
    assert torchblame("probe", "--off", "lowering:7", *PYTHON, "stand_in.py", 7, cwd=folder).returncode == 0
    mistyped = torchblame("probe", "--off", "lowering:77", *PYTHON, "stand_in.py", 7, cwd=folder)
    assert (mistyped.returncode, "never came to lowering:77" in mistyped.stderr) == (1, True)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_leaves_no_process_and_resumes(folder, how):
    process = paused(folder)
    process.send_signal(how)
    process.communicate()
    eventually(lambda: all_gone(folder))
    if how is not signal.SIGKILL:
        assert (process.returncode, diagnosis_in(folder)["summary"]) == (4, "the search was interrupted")

    (folder / "pause").unlink()
    journal = folder / "torchblame-out" / ".torchblame" / "journal.jsonl"
    journal.write_bytes(journal.read_bytes() + b'{"request": {"pl')
    assert torchblame(*RUN, "--jobs", 1, "--resume", *PYTHON, "job.py", cwd=folder).returncode == 1
    assert blamed(folder) == ["op13"]
    assert len(os.listdir(folder / "runs")) == diagnosis_in(folder)["probes"] + 1


@pytest.mark.parametrize("changed", ["job.py", "stand_in.py"])
def test_resuming_is_refused_after_an_edit(folder, changed):
    write(folder / "job.py", PAUSING)
    torchblame(*RUN, *PYTHON, "job.py", cwd=folder)
    before = diagnosis_in(folder)
    with (folder / changed).open("a") as file:
        file.write("\n# edited\n")
    result = torchblame(*RUN, "--resume", *PYTHON, "job.py", cwd=folder)
    assert (result.returncode, f"{changed} has changed" in result.stderr) == (2, True)
    assert diagnosis_in(folder) == before


def test_resuming_is_refused_under_another_torch(folder):
    torchblame(*RUN, *PYTHON, "stand_in.py", 7, cwd=folder)
    journal = folder / "torchblame-out" / ".torchblame" / "journal.jsonl"
    header, rest = journal.read_text().split("\n", 1)
    journal.write_text(json.dumps(json.loads(header) | {"torch": "2.0.0"}) + "\n" + rest)
    assert "torch has changed" in torchblame(*RUN, "--resume", *PYTHON, "stand_in.py", 7, cwd=folder).stderr


def test_a_second_run_keeps_out_of_the_first_ones_folder_and_works_in_its_own(folder):
    process = paused(folder)
    try:
        assert "another torchblame is using" in torchblame(*RUN, *PYTHON, "stand_in.py", 2, cwd=folder).stderr
        assert torchblame(*RUN, "--out", "other", *PYTHON, "stand_in.py", 2, cwd=folder).returncode == 1
        assert not any(is_gone(int(pid)) for pid in os.listdir(folder / "paused"))
    finally:
        process.terminate()
        process.communicate()


def test_the_budget_ends_a_probe_in_flight(folder):
    write(folder / "job.py", "import time; time.sleep(600)")
    result = torchblame(*RUN, "--budget", 0.01, *PYTHON, "job.py", cwd=folder)
    assert (result.returncode, diagnosis_in(folder)["summary"]) == (4, "the time budget ran out")


def test_a_timeout_ends_the_whole_family_and_blames_nobody(folder):
    write(folder / "job.sh", "setsid sleep 600 & mkdir paused/$! paused/$$; sleep 600")
    result = torchblame(*RUN, "--timeout", 1, "--", "sh", "job.sh", cwd=folder)
    assert (result.returncode, "larger --timeout" in result.stdout) == (4, True)
    assert os.listdir(folder / "paused")
    assert all_gone(folder)


@pytest.mark.parametrize(
    ("habit", "named"),
    [
        ("open('log.txt', 'a').close()", "log.txt"),
        ("import socket; s = socket.create_server(('127.0.0.1', 0)); time.sleep(2 * first)", "listens on port"),
    ],
)
def test_a_script_with_a_footprint_runs_one_at_a_time(folder, habit, named):
    write(
        folder / "job.py",
        f"""
        import os, sys, time
        from stand_in import compile_and_run

        first = not os.listdir("runs")
        os.mkdir(f"runs/{{os.getpid()}}")
        os.mkdir("busy")
        {habit}
        time.sleep(0.05)
        os.rmdir("busy")
        sys.exit(0 if compile_and_run(3) else 1)
        """,
    )
    result = torchblame(*RUN, "--jobs", 4, *PYTHON, "job.py", cwd=folder)
    assert named in result.stderr
    assert "one at a time" in result.stderr
    assert blamed(folder) == ["op3"]


@pytest.mark.parametrize(
    ("script", "status", "words"),
    [
        ("pass", 4, "never calls torch.compile"),
        ("raise KeyError('typo')", 3, "KeyError: 'typo'"),
        ("def broken(:", 3, "SyntaxError"),
        ("import sys; sys.exit(125)", 4, "cannot test"),
        ("import os; os.kill(os.getpid(), 9)", 4, "killed from outside"),
    ],
)
def test_a_first_run_that_leads_nowhere(folder, script, status, words):
    write(folder / "job.py", script)
    result = torchblame(*RUN, *PYTHON, "job.py", cwd=folder)
    assert (result.returncode, words in result.stdout) == (status, True), result.stdout


def test_the_users_own_sitecustomize_still_runs(folder):
    write(folder / "sitecustomize.py", "import builtins; builtins.MARK = 1")
    write(folder / "job.py", "MARK")
    result = torchblame(*RUN, *PYTHON, "job.py", cwd=folder, env=os.environ | {"PYTHONPATH": str(folder)})
    assert "never calls torch.compile" in result.stdout


def test_a_file_that_is_written_only_after_the_failure_makes_probes_take_turns(folder):
    script = """
        import os, sys, time
        from stand_in import compile_and_run

        if not compile_and_run(3):
            sys.exit(1)
        os.mkdir("busy")
        open("checkpoint.pt", "w").close()
        time.sleep(0.05)
        os.rmdir("busy")
    """
    write(folder / "job.py", script)
    result = torchblame(*RUN, "--jobs", 4, *PYTHON, "job.py", cwd=folder)
    assert "checkpoint.pt, so probes will run one at a time" in result.stderr
    assert blamed(folder) == ["op3"]
