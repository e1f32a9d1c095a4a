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

# It marks its runs in a cache folder, since its changes to the user's files are undone.
PAUSING = """
    import os, subprocess, sys, time
    from stand_in import compile_and_run

    os.mkdir(f"__pycache__/runs/{os.getpid()}")
    if len(os.listdir("__pycache__/runs")) > 5 and os.path.exists("__pycache__/pause"):
        escapee = subprocess.Popen(["sleep", "600"], start_new_session=True)
        os.mkdir(f"__pycache__/paused/{os.getpid()}"), os.mkdir(f"__pycache__/paused/{escapee.pid}")
        time.sleep(600)
    sys.exit(0 if compile_and_run(13) else 1)
"""


@pytest.fixture
def folder(tmp_path):
    place = tmp_path / "a földer"
    for name in ("__pycache__/runs", "__pycache__/paused"):
        (place / name).mkdir(parents=True)
    shutil.copy(Path(__file__).parents[1] / "stand_in.py", place)
    return place


def blamed(folder):
    return [culprit["name"] for culprit in diagnosis_in(folder)["culprits"]]


def paused(folder, *options):
    write(folder / "job.py", PAUSING)
    (folder / "__pycache__/pause").touch()
    process = start(*RUN, "--jobs", 1, *options, *PYTHON, "job.py", cwd=folder)
    eventually(lambda: len(os.listdir(folder / "__pycache__/paused")) == 2)
    return process


def all_gone(folder):
    return all(is_gone(int(pid)) for pid in os.listdir(folder / "__pycache__/paused"))


@pytest.mark.parametrize("option", ["--capture-limit", "--budget", "--reduce-seconds"])
def test_a_number_that_would_overflow_is_refused(folder, option):
    result = torchblame("run", option, "1e308", *PYTHON, "stand_in.py", 7, cwd=folder)
    assert (result.returncode, "1e308 is more than 1e+09" in result.stderr) == (2, True)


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

    (folder / "__pycache__/pause").unlink()
    journal = folder / "torchblame-out" / ".torchblame" / "journal.jsonl"
    journal.write_bytes(journal.read_bytes() + b'{"request": {"pl')
    assert torchblame(*RUN, "--jobs", 1, "--resume", *PYTHON, "job.py", cwd=folder).returncode == 1
    assert blamed(folder) == ["op13"]
    assert len(os.listdir(folder / "__pycache__/runs")) == diagnosis_in(folder)["probes"] + 1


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
        assert not any(is_gone(int(pid)) for pid in os.listdir(folder / "__pycache__/paused"))
    finally:
        process.terminate()
        process.communicate()


def test_the_budget_ends_a_probe_in_flight(folder):
    write(folder / "job.py", "import time; time.sleep(600)")
    result = torchblame(*RUN, "--budget", 0.01, *PYTHON, "job.py", cwd=folder)
    assert (result.returncode, diagnosis_in(folder)["summary"]) == (4, "the time budget ran out")


def test_a_timeout_ends_the_whole_family_and_blames_nobody(folder):
    write(folder / "job.sh", "setsid sleep 600 & mkdir __pycache__/paused/$! __pycache__/paused/$$; sleep 600")
    result = torchblame(*RUN, "--timeout", 1, "--", "sh", "job.sh", cwd=folder)
    assert (result.returncode, "larger --timeout" in result.stdout) == (4, True)
    assert os.listdir(folder / "__pycache__/paused")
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

        first = not os.listdir("__pycache__/runs")
        os.mkdir(f"__pycache__/runs/{{os.getpid()}}")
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


OVERWRITING = """
    import subprocess, sys
    from stand_in import compile_and_run

    subprocess.run("echo trained >> data.h5", shell=True)
    sys.exit(0 if compile_and_run(3) else 1)
"""


def test_with_no_terminal_a_file_that_cannot_be_put_back_stops_the_search_until_it_is_allowed(folder):
    write(folder / "job.py", OVERWRITING)
    (folder / "data.h5").write_text("old\n")
    result = torchblame(*RUN, *PYTHON, "job.py", cwd=folder)
    assert (result.returncode, diagnosis_in(folder)["starts"]) == (4, 1)
    assert all(words in result.stdout for words in ("data.h5", "--allow-writes", "exit status 1"))
    assert (folder / "data.h5").read_text() == "old\ntrained\n"
    assert torchblame(*RUN, "--resume", "--allow-writes", *PYTHON, "job.py", cwd=folder).returncode == 1
    assert blamed(folder) == ["op3"]


@pytest.mark.parametrize(("answer", "status"), [(b"y\n", 1), (b"n\n", 4)])
def test_on_a_terminal_the_user_is_asked_first(folder, answer, status):
    write(folder / "job.py", OVERWRITING)
    (folder / "data.h5").write_text("old\n")
    ours, theirs = os.openpty()
    command, shown = [*COMMAND, *RUN, *PYTHON, "job.py"], b""
    with subprocess.Popen(command, cwd=folder, stdin=theirs, stderr=theirs, stdout=subprocess.DEVNULL) as process:
        os.close(theirs)
        with open(ours, "r+b", buffering=0) as terminal, pytest.raises(OSError):
            while b"Go ahead?" not in shown:
                shown += terminal.read(4096)
            assert (b"data.h5" in shown, (folder / "data.h5").read_text()) == (True, "old\ntrained\n")
            terminal.write(answer)
            while True:
                terminal.read(4096)
    assert process.returncode == status


def test_a_shared_log_in_the_temporary_folder_is_named_and_never_cut_back(folder, tmp_path):
    script = f"""
        import sys
        from stand_in import compile_and_run

        for log in ({str(tmp_path / "shared.log")!r}, "own.log"):
            with open(log, "a") as file:
                print("start", file=file)
        sys.exit(0 if compile_and_run(3) else 1)
    """
    write(folder / "job.py", script)
    result = torchblame(*RUN, *PYTHON, "job.py", cwd=folder, env=os.environ | {"TMPDIR": str(tmp_path)})
    assert "It also adds to" in result.stderr
    assert len((tmp_path / "shared.log").read_text().split()) == diagnosis_in(folder)["starts"] > 1
    assert (folder / "own.log").read_text() == "start\n"


def test_a_new_search_that_dies_of_a_typo_keeps_the_last_results(folder):
    torchblame(*RUN, *PYTHON, "stand_in.py", 7, cwd=folder)
    before = (folder / "torchblame-out" / "diagnosis.json").read_bytes()
    write(folder / "job.py", "import torhc")
    assert "torchblame-out/earlier/1" in torchblame(*RUN, *PYTHON, "job.py", cwd=folder).stderr
    assert (folder / "torchblame-out" / "earlier" / "1" / "diagnosis.json").read_bytes() == before


def test_the_jobs_last_line_is_shown_while_it_runs(folder):
    script = """
        import os, time

        while not os.path.exists("__pycache__/seen"):
            print("\\x1b[1mloading 10%\\rloading 20%", flush=True)
            time.sleep(0.1)
    """
    write(folder / "job.py", script)
    with start(*RUN, *PYTHON, "job.py", cwd=folder) as process:
        shown = next(line for line in process.stderr if "the job prints" in line)
        (folder / "__pycache__" / "seen").touch()
        process.communicate()
    assert shown.endswith("the job prints: loading 20%\n")
