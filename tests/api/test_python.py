"""`torchblame.diagnose` and `torchblame.bisect`, from a process that is already in use."""

import json
import subprocess
import sys

import pytest
from command_line import write

import torchblame
from torchblame.model.diagnosis import Diagnosis as Plain

NOTEBOOK = """
    import json, sys
    from IPython.core.interactiveshell import InteractiveShell

    shell = InteractiveShell.instance()
    for cell in json.load(open("cells.json")):
        shell.run_cell(cell, store_history=True).raise_error()
    json.dump(shell.display_formatter.format(shell.user_ns["found"])[0], open("shown.json", "w"))
"""
PLANT = """
import atexit, torch, torchblame
from torch._inductor.lowering import lowerings
lowerings[torch.ops.aten.neg.default] = lowerings[torch.ops.aten.abs.default]
atexit.register(lambda: open("exits", "a").write("x"))
"""
DEFINE = """
@torch.library.custom_op("notebook::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x

twice.register_fake(torch.empty_like)

def model(x, *, fn):
    y = twice(x.mul_(0.5)).exp() * fn
    return y.neg()  # guilty <b>

torch.set_num_threads(2)
x = torch.rand(300, 300).share_memory_()
(x @ x).exp().sum()
torch.compile(torch.sin)(torch.ones(9))
"""
STATE = """
def state():
    modules = [torch._dynamo.eval_frame, torch._dynamo.convert_frame, torch._inductor.graph.GraphLowering]
    patches = [dict(vars(each)) for each in modules]
    patches += [dict(torch._dynamo.utils.counters["frames"]), x.tolist()]
    return patches, torch.get_rng_state().tolist(), torch.get_num_threads(), torch._inductor.config.get_config_copy()

import torch._inductor.graph
before = state()
"""
UNTOUCHED = """
assert state() == before
assert (x @ x).exp().sum() > 0
"""
AS_WITH_A_GPU = """
import torchblame.api.hosting
torchblame.api.hosting.obstacle_to_forking = lambda: "of this test"
"""
DIAGNOSE = "found = torchblame.diagnose(model, x, fn=3)"
BISECT = """
compiled = torch.compile(model)
found = torchblame.bisect(lambda: torch.testing.assert_close(compiled(x.clone(), fn=3), model(x.clone(), fn=3)))
"""


@pytest.mark.usefixtures("used_before")
@pytest.mark.parametrize(
    ("way", "asking"),
    [
        ("", DIAGNOSE),
        pytest.param("", BISECT, marks=pytest.mark.slow),
        pytest.param(AS_WITH_A_GPU, DIAGNOSE, marks=pytest.mark.slow),
        pytest.param(AS_WITH_A_GPU, BISECT, marks=pytest.mark.slow),
    ],
    ids=["forked diagnose", "forked bisect", "pickled diagnose", "pickled bisect"],
)
def test_from_a_notebook(folder, way, asking):
    cells = [PLANT, DEFINE, way, STATE, asking, UNTOUCHED, "assert found.culprits[0].kind is torchblame.Kind.LOWERING"]
    (folder / "cells.json").write_text(json.dumps(cells))
    command = [sys.executable, write(folder / "notebook.py", NOTEBOOK)]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    shown = json.loads((folder / "shown.json").read_text())
    assert shown["text/plain"].startswith("fault: wrong result, in Inductor")
    assert "lowering of aten.neg.default" in shown["text/plain"]
    assert "return y.neg()  # guilty &lt;b&gt;" in shown["text/html"]
    assert ("Probes were new processes" in shown["text/plain"]) == bool(way)
    assert (folder / "exits").read_text() == "x"


@pytest.mark.parametrize("options", [{"repeat": 0}, {"repeat": None}, {"jobs": 1.5}, {"timeout": float("nan")}])
def test_wrong_options(options):
    with pytest.raises(ValueError, match="must be a positive"):
        torchblame.Investigator(**options)


def test_wrong_usage_loses_nothing(tmp_path):
    theirs = write(tmp_path / "diagnosis.json", "mine")
    with pytest.raises(ValueError, match=r"Investigator\(out="):
        torchblame.Investigator(out=tmp_path).bisect(bool)
    with pytest.raises(TypeError, match="not a bool"):
        torchblame.bisect(True)
    assert theirs.read_text() == "mine"


def test_the_public_diagnosis_has_every_stored_field():
    assert set(torchblame.Diagnosis.__struct_fields__) == {*Plain.__struct_fields__, "out"}
