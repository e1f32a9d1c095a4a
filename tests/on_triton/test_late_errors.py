"""A kernel's fault on the GPU, which comes to light in a later launch or never, from end to end on a mock."""

import shutil
from pathlib import Path

import pytest
import torch
from command_line import diagnosis_in, torchblame, write

pytestmark = [pytest.mark.hooks, pytest.mark.skipif(torch.cuda.is_available(), reason="the mock stands in for the GPU")]

SCRIPT = """
    import torch
    import triton_on_cpu
    import late_gpu

    def model(x, weight):
        h = (x @ weight).relu()
        h = (h @ weight).erf()
        return {result}

    weight = torch.randn(8, 8, requires_grad=True)
    torch.compile(model)(torch.randn(4, 8), weight).sum().backward()
"""
LINE_OF_ERF = 8


@pytest.mark.parametrize(
    ("result", "options", "is_replayed"),
    [
        pytest.param("(h @ weight).sin()", [], True, id="raised by the next launch"),
        pytest.param("h.detach() + weight[0]", ["--no-compare"], False, id="late", marks=pytest.mark.slow),
    ],
)
def test_the_kernel_that_faulted_is_named_and_its_lowering_blamed(case, tmp_path, result, options, is_replayed):
    case("triton_on_cpu")
    shutil.copy(Path(__file__).with_name("late_gpu.py"), tmp_path)
    write(tmp_path / "script.py", SCRIPT.format(result=result))
    told = torchblame("run", "--culprit-only", *options, "script.py", cwd=tmp_path).stdout
    found = diagnosis_in(tmp_path)
    assert found["verdict"] == "fault", told
    culprit, (kernel,) = found["culprits"][0], found["kernels"]
    assert (culprit["kind"], culprit["source"][0]["line"]) == ("lowering", LINE_OF_ERF), told
    assert "CUDA error: an illegal memory access" in told
    assert (kernel["faulted"], "aten.erf.default" in kernel["ops"]) == (True, True)
    assert "is the kernel in which the GPU faults" in " ".join(told.split())
    assert bool(found.get("replay")) == is_replayed
