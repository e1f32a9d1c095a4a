"""More workers: a real Ray cluster that loses a node, and one GPU for each local job."""

import os
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest
from command_line import COMMAND, diagnosis_in, torchblame, write

from torchblame.driver.run import journal, machine
from torchblame.driver.run.hosts.ray.mirror import Mirror
from torchblame.model.decisions.plan import Plan

ISOLATED = ["unshare", "--net", *["--map-root-user"] * bool(os.geteuid())]
STANDING_IN = """
    import os, sys, time
    from stand_in import compile_and_run

    assert ("NODE" in os.environ) == ("torchblame-" in __file__), "a worker runs its own copy of the files"
    time.sleep(1.5 * (os.environ.get("NODE") == "second"))
    sys.exit(0 if compile_and_run(int(open("guilty.txt").read())) else 1)
"""
PLANTED = """
    import torch
    from torch._inductor.lowering import lowerings

    lowerings[torch.ops.aten.neg.default] = lowerings[torch.ops.aten.abs.default]
    torch.compile(lambda x: x.exp().neg().sum(0))(torch.ones(4, 8))
"""


def can_isolate():
    return shutil.which("unshare") and subprocess.run([*ISOLATED, "true"], check=False).returncode == 0


@pytest.mark.skipif(not find_spec("ray") or not can_isolate(), reason="needs Ray, and a network namespace to hold it")
@pytest.mark.parametrize(
    ("job", "workload"),
    [(STANDING_IN, ["--", sys.executable, "job.py"]), pytest.param(PLANTED, ["job.py"], marks=pytest.mark.slow)],
    ids=["stand-in", "torch"],
)
def test_a_cluster_that_loses_a_node_gives_the_local_diagnosis(folder, job, workload):
    write(folder / "job.py", job)
    write(folder / "guilty.txt", "17")
    torchblame("run", "--culprit-only", *workload, cwd=folder)
    local = diagnosis_in(folder)
    command = [*COMMAND, "run", "--culprit-only", "--ray", "ADDRESS", *workload]
    with tempfile.TemporaryDirectory() as home:  # The paths of Ray's sockets must be short.
        variables = {
            "HOME": home,
            "TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        result = subprocess.run(
            [*ISOLATED, sys.executable, Path(__file__).parents[2] / "ray_cluster.py", *command],
            cwd=folder,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            check=False,
        )
    assert "Workers on the cluster: 2," in result.stderr, result.stderr
    assert "A worker was lost" in result.stderr, result.stderr
    assert "will run here" not in result.stderr
    remote = diagnosis_in(folder)
    assert local["culprits"] and remote["culprits"], result.stderr
    assert [remote[field] for field in ("verdict", "stage", "culprits", "proof")] == [
        local[field] for field in ("verdict", "stage", "culprits", "proof")
    ]
    entries = journal.read(folder / "torchblame-out" / ".torchblame" / "journal.jsonl")[1]
    assert sum(entry.outcome.fresh for entry in entries) == 2, "only the first run and the cure ran here"


@pytest.mark.skipif(not find_spec("ray"), reason="needs Ray")
def test_an_address_that_is_none(folder):
    result = torchblame("run", "--ray", "127.0.0.1:port", "stand_in.py", cwd=folder)
    assert (result.returncode, "cannot reach a Ray cluster" in result.stderr) == (2, True)


def test_a_mirror_has_what_was_sent_and_links_to_the_rest(tmp_path):
    (home := tmp_path / "project").mkdir()
    write(home / "data.bin", "on every node")
    mirror = Mirror(tmp_path / "mirror", [str(home)])
    mirror.fill({f"{home}/job.py": [b"se", b"nt"]})
    assert [Path(mirror.inward(f"{home}/{name}")).read_text() for name in ("job.py", "data.bin")] == [
        "sent",
        "on every node",
    ]
    plan = Plan(off=(f"fake_kernel:break/op/{home}/job.py:3", f"op:{home}-other/job.py"))
    assert [str(tmp_path / "mirror") in id for id in mirror.inward(plan).off] == [True, False]
    assert mirror.outward(mirror.inward(plan)) == plan


@pytest.mark.parametrize(
    ("visible", "jobs", "needs", "expected"),
    [
        ("4,5,6", 3, 1, ["4", "5", "6"]),
        ("0,1", 3, 1, ["0", "1", "0"]),
        ("0,1,2,3,4", 2, 2, ["0,1", "2,3"]),
        ("0,1,2", 2, 2, [None, None]),
        ("0,1", 1, 1, [None]),
        ("0,1", 2, 0, [None, None]),
    ],
)
def test_gpus_are_shared_out(monkeypatch, visible, jobs, needs, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [share.get("CUDA_VISIBLE_DEVICES") for share in machine.gpu_shares(jobs, needs)] == expected


def test_no_two_probes_are_on_one_gpu_at_once(folder):
    job = """
        import os, sys, time
        from stand_in import compile_and_run

        os.makedirs(f"__pycache__/used/{os.environ['CUDA_VISIBLE_DEVICES']}", exist_ok=True)
        os.mkdir(busy := f"busy-{os.environ['CUDA_VISIBLE_DEVICES']}")
        time.sleep(0.1)
        os.rmdir(busy)
        sys.exit(0 if compile_and_run(3, "cuda") else 1)
    """
    write(folder / "job.py", job)
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "2,7"}
    torchblame("run", "--culprit-only", "--jobs", 2, "--", sys.executable, "job.py", cwd=folder, env=environment)
    assert diagnosis_in(folder)["culprits"][0]["name"] == "op3"
    assert set(os.listdir(folder / "__pycache__" / "used")) == {"2,7", "2", "7"}


def test_by_default_no_more_jobs_start_than_fit_into_memory(monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 64)
    monkeypatch.setattr(machine, "free_memory", lambda: 13 << 30)
    assert [machine.default_jobs(gib << 30) for gib in (0, 2, 20)] == [8, 3, 1]
