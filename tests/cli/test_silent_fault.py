"""A script that exits with 0 and a wrong result, from the first run to its capture, workaround, repro and draft."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from command_line import diagnosis_in, torchblame, write

pytestmark = pytest.mark.xdist_group("silent fault")

TRAINING = """
    import os
    import torch
    from torch._inductor.codegen.cpp import CppOverrides, CppVecOverrides

    CppOverrides.minimum = staticmethod(CppOverrides.maximum)
    CppVecOverrides.minimum = staticmethod(CppVecOverrides.maximum)

    def model(x, weight, limit):
        hidden = (x @ weight).tanh()
        hidden = torch.minimum(hidden, limit) if limit is not None else hidden  # guilty
        return hidden.sum(1)

    os.mkdir(f"__pycache__/runs/{os.getpid()}")
    torch.manual_seed(0)
    compiled, weight = torch.compile(model), torch.randn(24, 24)
    for step in range(40):
        compiled(torch.randn(24, 24), weight, torch.rand(24) if step >= 30 else None)
    os.mkdir(f"__pycache__/ends/{os.getpid()}")
"""


def python(*args, cwd, **environment):
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def diagnosed(tmp_path_factory, used_before):
    folder = tmp_path_factory.mktemp("silent")
    for name in ("runs", "ends"):
        (folder / "__pycache__" / name).mkdir(parents=True)
    write(folder / "train.py", TRAINING)
    result = torchblame("run", "train.py", cwd=folder)
    assert result.returncode == 1, result.stdout + result.stderr
    return folder, result.stdout, diagnosis_in(folder)


@pytest.fixture
def capture(diagnosed, tmp_path):
    return shutil.copytree(diagnosed[0] / "torchblame-out" / "capture", tmp_path / "elsewhere")


def test_the_call_the_kernel_and_the_culprit_are_named(diagnosed):
    _, printed, diagnosis = diagnosed
    culprit = diagnosis["culprits"][0]
    assert (culprit["kind"], culprit["name"]) == ("lowering", "aten.minimum.default")
    assert culprit["source"][0]["text"].endswith("# guilty")
    assert "call 31 of model" in printed
    assert "error against float64" in printed
    assert "aten.minimum.default" in next(kernel for kernel in diagnosis["kernels"] if kernel["wrong"])["ops"]


def test_the_script_is_stopped_at_that_call_and_run_again_only_to_try_cures(diagnosed):
    folder, _, diagnosis = diagnosed
    runs, ends = (len(os.listdir(folder / "__pycache__" / name)) for name in ("runs", "ends"))
    assert diagnosis["replay"]["confirmed"]
    assert runs == ends + 1
    assert runs < diagnosis["probes"] / 3


def test_the_workaround_is_plain_torch_and_comes_with_wider_cures(diagnosed):
    folder, _, diagnosis = diagnosed
    workaround = (folder / "torchblame-out" / "workaround.py").read_text()
    assert "make_fallback(torch.ops.aten.minimum.default" in workaround
    assert "import torchblame" not in workaround
    assert diagnosis["cures"][-1]["description"] == "leave out Inductor"
    assert all(cure["speed"] or cure["unmeasured"] for cure in diagnosis["cures"])


def test_the_repro_is_one_op_and_stands_alone(diagnosed, tmp_path):
    folder, _, diagnosis = diagnosed
    repro = shutil.copy(folder / "torchblame-out" / "repro.py", tmp_path)
    assert (diagnosis["repro"]["ops"], diagnosis["repro"]["data"]) == (1, None)
    assert "Tensor-likes are not close" in python(repro, cwd=tmp_path).stderr
    assert python(repro, cwd=tmp_path, TORCH_COMPILE_DISABLE="1").returncode == 0
    text = (tmp_path / "repro.py").read_text()
    assert "torchblame" not in text
    assert "24" not in text
    assert text in (folder / "torchblame-out" / "issue.md").read_text()


@pytest.mark.slow
def test_the_capture_is_diagnosed_elsewhere_without_the_script_and_beside_its_results(diagnosed, tmp_path):
    out = shutil.copytree(diagnosed[0] / "torchblame-out", tmp_path / "torchblame-out")
    result = torchblame("replay", "--culprit-only", out.name, cwd=tmp_path)
    assert (result.returncode, "A capture is code" in result.stderr) == (1, True)
    assert (diagnosis_in(tmp_path), (out / "workaround.py").exists()) == (diagnosed[2], True)
    culprit = json.loads((out / "replay" / "diagnosis.json").read_text())["culprits"][0]
    assert (culprit["name"], culprit["source"][0]["line"]) == ("aten.minimum.default", 11)


def test_showing_a_capture_runs_none_of_it(capture):
    description = json.loads((capture / "capture.json").read_text())
    description["program"]["setup"].append({"text": "open('ran', 'w').close(); raise SystemExit"})
    (capture / "capture.json").write_text(json.dumps(description))
    shown = torchblame("replay", "--show", capture, cwd=capture.parent).stdout
    assert "weights_only=True" in shown
    assert "open('ran', 'w')" in shown
    assert os.listdir(capture.parent) == [capture.name]


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("tensors.pt", lambda content: content[:-9], "tensors.pt is truncated"),
        ("capture.json", lambda content: content[:-9], "capture.json is truncated"),
        ("capture.json", lambda content: content.replace(b'"format": 1', b'"format": 99'), "from a newer torchblame"),
        ("tensors.pt", None, "is not a whole capture"),
    ],
)
def test_a_damaged_or_newer_capture_is_refused(capture, name, damage, words):
    if damage:
        (capture / name).write_bytes(damage((capture / name).read_bytes()))
    else:
        (capture / name).unlink()
    result = torchblame("replay", capture, cwd=capture.parent)
    assert (result.returncode, words in result.stderr) == (2, True), result.stderr
