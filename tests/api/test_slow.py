import time

import pytest
import torch

import torchblame


def job():
    function = torch.compile(lambda x: (time.sleep(0.002), x + 1), backend=lambda gm, inputs: gm.forward)
    with torch.compiler.set_stance("force_eager"):
        for _ in range(300):
            function(torch.ones(3))
    return torch.zeros(3)


@pytest.mark.slow
def test_a_function_is_observed_in_another_process(tmp_path):
    found = torchblame.Investigator(out=tmp_path).slow(job)
    assert (found.verdict, found.culprits[0].kind) == (torchblame.Verdict.SLOW, "not_compiled")
    assert "force_eager" in str(found)
    assert "force_eager" in found._repr_html_()
