"""`torchblame slow` on whole scripts. Their backend makes no kernels, and dawdles so that its compiles count."""

import subprocess
import sys

import pytest
from command_line import diagnosis_in, torchblame, write

OPENING = """
    import sys, time, torch

    def dawdling(gm, example_inputs):
        time.sleep(1)
        print("compiled")
        return gm.forward

    class Stream(torch.nn.Module):
        position = 2

        def forward(self, x):
            return x + self.position

    model = torch.compile(stream := Stream(), backend=dawdling)
"""
RECOMPILING = f"""{OPENING}
    for stream.position in range(2, 30):
        model(torch.ones(3))
"""


def test_recompiles_are_told_early_and_cured_by_a_workaround(tmp_path):
    write(tmp_path / "job.py", RECOMPILING)
    run = torchblame("slow", "job.py", "--token", "sk-very-secret", cwd=tmp_path)
    found = diagnosis_in(tmp_path)
    assert (run.returncode, found["verdict"], found["probes"]) == (1, "slow", 2), run.stdout + run.stderr
    assert (found["culprits"][0]["kind"], found["culprits"][0]["source"][0]["line"]) == ("recompile", 13)
    assert "So far: self.position changes" in run.stderr
    assert "graphs compiled: 1 in place of 8" in run.stdout
    assert not any("very-secret" in path.read_text() for path in tmp_path.glob("torchblame-out/[a-z]*.*"))
    cured = "import runpy; runpy.run_path('torchblame-out/workaround.py'); runpy.run_path('job.py')"
    assert subprocess.check_output([sys.executable, "-c", cured], cwd=tmp_path, text=True) == "compiled\n"


def test_a_job_that_writes_is_started_once_and_the_budget_ends_it_between_two_calls(tmp_path):
    endless = """
    while True:
        with open("log.txt", "a") as file:
            file.write("begun ")
            file.flush()
            stream.position += 1
            file.write("ended\\n")
        model(torch.ones(3))
        if stream.position == 20:
            time.time = lambda: float("inf")
    """
    write(tmp_path / "job.py", OPENING + endless)
    run = torchblame("slow", "--budget", 30, "job.py", cwd=tmp_path)
    found = diagnosis_in(tmp_path)
    assert (run.returncode, found["probes"], found["workaround"]) == (1, 1, None), run.stdout + run.stderr
    assert "ended before it was done" in found["notes"][0]
    assert found["culprits"][0]["tried"].startswith("not tried")
    assert (tmp_path / "log.txt").read_text() == "begun ended\n" * 19


def test_a_parent_does_not_go_on_after_the_budget_has_ended_its_child(tmp_path):
    write(tmp_path / "child.py", OPENING + "    time.time = lambda: float('inf')\n    model(torch.ones(3))")
    parent = "import subprocess, sys; subprocess.run([sys.executable, 'child.py']); open('published', 'w')"
    write(tmp_path / "job.py", parent)
    run = torchblame("slow", "--budget", 600, "job.py", cwd=tmp_path)
    assert "ended before it was done" in diagnosis_in(tmp_path)["notes"][0], run.stdout + run.stderr
    assert not (tmp_path / "published").exists()


def test_a_job_that_fails_by_itself_is_not_called_slow(tmp_path):
    write(tmp_path / "job.py", "raise SystemExit('no data')")
    run = torchblame("slow", "job.py", cwd=tmp_path)
    assert (run.returncode, diagnosis_in(tmp_path)["verdict"]) == (3, "fails_without_compile")
    assert "no data" in run.stdout


def test_a_run_that_says_nothing_is_not_put_down_to_a_missing_compile(tmp_path):
    write(tmp_path / "job.py", "raise SystemExit(125)")
    result = torchblame("slow", "job.py", cwd=tmp_path)
    assert (result.returncode, "status 125" in result.stdout) == (4, True)
    assert "TORCHDYNAMO_DISABLE" not in result.stdout


def test_run_points_to_slow_if_a_healthy_job_hits_the_recompile_limit(tmp_path):
    write(tmp_path / "job.py", RECOMPILING.replace("time.sleep(1)", "pass"))
    run = torchblame("run", "--culprit-only", "job.py", cwd=tmp_path)
    assert (run.returncode, run.stdout.count("`torchblame slow`")) == (0, 1)


@pytest.mark.slow
def test_under_torchrun_the_first_ranks_calls_are_timed_beside_eager(tmp_path):
    script = """
    import torch, torch.distributed as dist

    class Net(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).sin().sum()

    dist.init_process_group("gloo")
    model = torch.compile(torch.nn.parallel.DistributedDataParallel(Net(4, 4)), backend=lambda gm, _: gm.forward)
    for _ in range(20):
        model(torch.ones(4)).backward()
    dist.barrier()
    """
    write(tmp_path / "job.py", script)
    run = torchblame(
        "slow", "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2, "job.py", cwd=tmp_path
    )
    found = diagnosis_in(tmp_path)
    assert found["payoff"]["calls"] == 20, run.stdout + run.stderr
    assert "The times are those of rank 0." in found["notes"]
