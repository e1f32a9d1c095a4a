"""The habits of torch's bisector: its variable, and start, good, bad, skip and end."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from command_line import diagnosis_in, torchblame, write


@pytest.fixture
def folder(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "stand_in.py", tmp_path)
    return tmp_path


PLANTED = """
    import torch
    from torch._inductor.lowering import lowerings

    lowerings[torch.ops.aten.neg.default] = lowerings[torch.ops.aten.abs.default]
    loss = torch.compile(lambda x: x.exp().neg())(torch.ones(()))
    print("good" if loss < 0 else "bad")
"""
STANDING_IN = """
    import sys
    from stand_in import compile_and_run

    print("good" if compile_and_run(11) else "bad")
    assert not sys.argv[1:], "the node lost its mount"
"""


def setting_in(step):
    (line,) = [line for line in step.stdout.splitlines() if line.startswith("    ")]
    return line


def launch(setting, folder, script="job.py"):
    command = f"{setting} {sys.executable} {script}"
    return subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True, check=False).stdout.strip()


@pytest.mark.parametrize(
    ("job", "culprit"),
    [(STANDING_IN, "op11"), pytest.param(PLANTED, "aten.neg.default", marks=pytest.mark.slow)],
    ids=["stand-in", "torch"],
)
def test_a_whole_search(folder, job, culprit):
    write(folder / "job.py", job)
    step = torchblame("start", cwd=folder)
    while step.stdout.startswith("Step"):
        setting = setting_in(step)
        step = torchblame("skip" if "only records" in step.stdout else launch(setting, folder), cwd=folder)
    assert step.returncode == 1, step.stdout + step.stderr
    assert diagnosis_in(folder)["culprits"][0]["name"] == culprit
    assert diagnosis_in(folder)["probes"] <= 20
    assert "the search has its answer" in torchblame("good", cwd=folder).stderr
    assert culprit in torchblame("end", cwd=folder).stdout
    assert "TORCHBLAME" not in launch(setting, folder, "-c 'import os; print(os.environ)'")
    assert (folder / "torchblame-out" / "report.html").exists()


def test_a_verdict_needs_a_run_and_a_search_is_not_lost_by_mistake(folder):
    write(folder / "job.py", STANDING_IN)
    assert "Begin one with `torchblame start`" in torchblame("bad", cwd=folder).stderr
    assert "Choose another --out" in torchblame("start", "--out", "a b", cwd=folder).stderr
    setting = setting_in(torchblame("start", "--only", "lowering", cwd=folder))
    assert "TORCHBLAME" not in launch("", folder, "-c 'import os; print(os.environ)'")
    unrun = torchblame("bad", cwd=folder)
    assert (unrun.returncode, "nothing to judge" in unrun.stderr) == (2, True)
    launch(setting, folder, "job.py preempted")
    second = torchblame(launch(setting, folder), cwd=folder)
    assert second.stdout.startswith("Step 2: Does it pass without the compiler?")
    assert "under way" in torchblame("start", cwd=folder).stderr
    assert torchblame("start", "--resume", cwd=folder).stdout == second.stdout
    assert torchblame("end", cwd=folder).stdout.startswith("inconclusive: the search was ended")
    assert diagnosis_in(folder)["failure"]["ending"] == "judged"


def test_a_search_that_an_earlier_release_began_goes_on(folder):
    state = folder / "torchblame-out" / ".torchblame"
    (state / "by-hand").mkdir(parents=True)
    (state / "lock").touch()
    shutil.copy(Path(__file__).parents[1] / "samples" / "by-hand-1.jsonl", state / "by-hand" / "journal.jsonl")
    assert torchblame("start", "--resume", cwd=folder).stdout.startswith("Step 4:")


@pytest.mark.parametrize(
    ("reading", "chosen", "expected"),
    [
        ("['{}']", {}, "inductor"),
        ("['{}']", {"TORCH_COMPILE_BACKEND": "aot_eager"}, "aot_eager"),
        (".get('{}', 'eager')", {}, "inductor"),
        (".get('{}', 'mine')", {}, "mine"),
    ],
)
def test_a_script_for_torchs_bisector_gets_its_variable(folder, reading, chosen, expected):
    write(folder / "job.py", f"import os; print(os.environ{reading.format('TORCH_COMPILE_BACKEND')})")
    assert torchblame("probe", "job.py", cwd=folder, env=os.environ | chosen).stdout.strip() == expected
