"""The machine lets a run down. Nothing is lost, and nobody is blamed."""

import os
import random
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from command_line import COMMAND, diagnosis_in, eventually, start, torchblame, write

RUN = ["run", "--culprit-only", "--jobs", "2"]
JOB = ["--", sys.executable, "job.py"]
IN_A_MOUNT_NAMESPACE = ["unshare", "--mount", *["--map-root-user"] * bool(os.geteuid())]


@pytest.fixture
def folder(tmp_path):
    shutil.copy(Path(__file__).parents[2] / "stand_in.py", tmp_path)
    return tmp_path


def job(folder, mishap=""):
    (folder / "__pycache__/runs").mkdir(parents=True)
    script = f"""
        import os, signal, sys
        from stand_in import compile_and_run

        passes = compile_and_run(13)
        os.mkdir(f"__pycache__/runs/{{os.getpid()}}")
        runs = len(os.listdir("__pycache__/runs"))
        {mishap}
        sys.exit(0 if passes else 1)
    """
    write(folder / "job.py", script)


def blamed(folder):
    return [culprit["name"] for culprit in diagnosis_in(folder)["culprits"]]


@pytest.mark.parametrize(
    "mishap", ["if runs % 4 == 0: os.kill(os.getpid(), signal.SIGKILL)", "if runs % 4 == 0: raise MemoryError"]
)
def test_a_probe_that_is_short_of_memory_is_run_again_alone(folder, mishap):
    job(folder, mishap)
    result = torchblame(*RUN, *JOB, cwd=folder)
    assert blamed(folder) == ["op13"]
    assert "probes will run one at a time" in result.stderr


def test_a_full_disk_is_known_by_the_error_and_not_by_what_the_script_prints(folder):
    job(folder, "print('a mirror says: No space left on device')")
    torchblame(*RUN, *JOB, cwd=folder)
    assert blamed(folder) == ["op13"]

    shutil.rmtree(folder / "__pycache__")
    job(folder, "if runs == 5: open('/dev/full', 'wb', buffering=0).write(b'checkpoint')")
    assert torchblame(*RUN, *JOB, cwd=folder).stdout.startswith("inconclusive: the disk is full")


def test_a_full_disk_is_known_behind_the_scripts_own_error(folder):
    job(folder, "if runs == 5: raise RuntimeError('not saved') from OSError(28, os.strerror(28))")
    assert torchblame(*RUN, *JOB, cwd=folder).stdout.startswith("inconclusive: the disk is full")


def can_mount():
    command = [*IN_A_MOUNT_NAMESPACE, "mount", "-t", "tmpfs", "none", "/mnt"]
    return shutil.which("unshare") and subprocess.run(command, capture_output=True, check=False).returncode == 0


@pytest.mark.skipif(not can_mount(), reason="needs a mount namespace, for a small disk of its own")
def test_a_full_disk_stops_the_search_and_it_goes_on_once_there_is_room(folder):
    job(folder, "if runs == 8: os.system('cat /dev/zero > disk/filler 2> /dev/null')")
    (folder / "disk").mkdir()
    run, workload = shlex.join([*COMMAND, *RUN, "--out", "disk/out"]), shlex.join(JOB)
    steps = f"mount -t tmpfs -o size=2m none disk; {run} {workload}; echo status $?; "
    steps += f"rm disk/filler; {run} --resume {workload}"
    result = subprocess.run(
        [*IN_A_MOUNT_NAMESPACE, "sh", "-c", steps], cwd=folder, capture_output=True, text=True, check=False
    )
    first, second = result.stdout.split("status 4\n")
    assert first.startswith("inconclusive")
    assert "Traceback" not in result.stderr
    assert "Resuming after 0 probes" not in result.stderr
    assert "lowering of op13" in second


def test_a_journal_that_is_cut_anywhere_resumes(folder):
    job(folder)
    torchblame(*RUN, *JOB, cwd=folder)
    journal = folder / "torchblame-out" / ".torchblame" / "journal.jsonl"
    for length in (len(journal.read_bytes()) * 9 // 10, 30):
        os.truncate(journal, length)
        assert torchblame(*RUN, "--resume", *JOB, cwd=folder).returncode == 1
        assert blamed(folder) == ["op13"]


def test_it_survives_being_killed_again_and_again(folder):
    job(folder)
    moments, runs = random.Random(0), folder / "__pycache__/runs"
    for kill in range(4):
        process = start(*RUN, *["--resume"] * bool(kill), *JOB, cwd=folder)
        until = len(os.listdir(runs)) + moments.randint(1, 5)
        eventually(lambda until=until, run=process: len(os.listdir(runs)) >= until or run.poll() is not None)
        process.kill()
        process.communicate()
    assert torchblame(*RUN, "--resume", *JOB, cwd=folder).returncode == 1
    assert blamed(folder) == ["op13"]


def test_an_abort_is_known_by_the_gpus_fault_that_it_printed(folder):
    printed = "terminate called\\nwhat(): CUDA error: misaligned address\\n"
    job(folder, f"if not passes: print('{printed}', 'frame\\n' * 2000, flush=True); os.abort()")
    torchblame(*RUN, *JOB, cwd=folder)
    failure = diagnosis_in(folder)["failure"]
    assert (blamed(folder), failure["what"], failure["signature"]) == (["op13"], "CUDA error", "misaligned address")
