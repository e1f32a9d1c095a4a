"""Whole diagnoses of planted faults, on the installed torch."""

import os
import shutil
import subprocess
import sys

import pytest
from command_line import diagnosis_in, torchblame, write

pytestmark = pytest.mark.usefixtures("used_before")

MODEL = """
    import torch

    def model(x):
        y = x.exp()
        y = y.neg()  # guilty
        return y.sum(0)

    def check(device="cpu", **options):
        x = torch.randn(4, 8, device=device)
        torch.testing.assert_close(torch.compile(model, **options)(x), model(x))
"""
BAD_LOWERING = """
    import sys, torch, model
    from torch._inductor.lowering import lowerings

    lowerings[torch.ops.aten.neg.default] = lowerings[torch.ops.aten.abs.default]
"""


def diagnose(folder, script, *options, workload=("main.py",), **more):
    write(folder / "model.py", MODEL)
    write(folder / "main.py", script)
    result = torchblame("run", *options, *workload, cwd=folder, **more)
    diagnosis = diagnosis_in(folder)
    assert diagnosis["culprits"], result.stdout
    return diagnosis


def top(diagnosis):
    culprit = diagnosis["culprits"][0]
    return diagnosis["stage"], culprit["kind"], culprit["name"], culprit["source"][0]["text"]


def contents(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def test_the_demo_is_solved_and_touches_nothing_but_its_folder(tmp_path, private_compile_cache):
    before = contents(private_compile_cache)
    result = torchblame("demo", cwd=tmp_path, env=os.environ | {"TORCH_COMPILE_DEBUG": "1"})
    assert result.returncode == 0, result.stdout
    assert "lowering of aten.erf.default" in result.stdout
    assert "one at a time" not in result.stderr
    assert diagnosis_in(tmp_path)["notes"] == []
    assert os.listdir(tmp_path) == ["torchblame-out"]
    assert contents(private_compile_cache) == before


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_inductor_under_a_custom_backend_in_a_module_with_arguments(tmp_path, device):
    script = f"""{BAD_LOWERING}
    def backend(gm, inputs):
        return torch._inductor.compile(gm, inputs)

    if __name__ == "__main__":
        torch.save(torch.ones(1), "checkpoint.pt")
        model.check(sys.argv[2], backend=backend)
    """
    diagnosis = diagnose(tmp_path, script, "--culprit-only", workload=("-m", "main", "--out", device))
    assert top(diagnosis) == ("inductor", "lowering", "aten.neg.default", "y = y.neg()  # guilty")


@pytest.mark.slow
def test_a_fault_in_a_custom_backend_that_is_built_on_inductor(tmp_path):
    script = """
    import torch, model
    from torch._inductor.compile_fx import compile_fx

    def tidy(gm, inputs):
        for node in gm.graph.find_nodes(op="call_method", target="neg"):
            node.target = "abs"
        gm.recompile()
        return compile_fx(gm, inputs)

    model.check(backend=tidy)
    """
    assert top(diagnose(tmp_path, script, "--culprit-only")) == (None, "backend", "tidy", "y = y.neg()  # guilty")


@pytest.mark.slow
def test_a_crash_that_needs_the_scripts_own_option_and_is_cured_by_a_tried_setting(tmp_path):
    script = """
    import ctypes, torch, model
    from torch._inductor import config, lowering

    neg = lowering.lowerings[torch.ops.aten.neg.default]
    crash = lambda x: ctypes.string_at(0) if config.aggressive_fusion else neg(x)
    lowering.lowerings[torch.ops.aten.neg.default] = crash
    model.check(options={"aggressive_fusion": True})
    """
    diagnosis = diagnose(tmp_path, script, "--culprit-only", "--try", "inductor.aggressive_fusion=False")
    assert diagnosis["summary"] == "crash, in Inductor"
    assert [culprit["name"] for culprit in diagnosis["culprits"]] == ["aten.neg.default", "inductor.aggressive_fusion"]
    assert diagnosis["cures"][0]["description"] == "torch._inductor.config.aggressive_fusion = False"


@pytest.mark.slow
def test_another_random_stream_is_expected(tmp_path):
    script = """
    import torch

    def draw(function):
        torch.manual_seed(0)
        return function(torch.ones(64))

    assert torch.equal(draw(torch.compile(torch.rand_like)), draw(torch.rand_like))
    """
    diagnosis = diagnose(tmp_path, script, "--culprit-only")
    assert (diagnosis["verdict"], diagnosis["culprits"][0]["name"]) == (
        "expected_difference",
        "inductor.fallback_random",
    )


@pytest.mark.slow
def test_a_stale_entry_in_the_users_cache(tmp_path, private_compile_cache):
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    shutil.copytree(private_compile_cache, tmp_path / "cache")
    write(tmp_path / "model.py", MODEL)
    write(tmp_path / "poison.py", f"{BAD_LOWERING}\n    model.check()")
    assert subprocess.run([sys.executable, "poison.py"], cwd=tmp_path, env=environment, check=False).returncode == 1
    diagnosis = diagnose(tmp_path, "import model; model.check()", "--culprit-only", env=environment)
    assert [culprit["name"] for culprit in diagnosis["culprits"]] == ["stale entry in the compile cache"]
