"""The choice among a matmul's templates is a decision. The timings are made up, so that the winner is known."""

import pytest
import torch
from planting import EVERYTHING, line_of, named
from torch._inductor.scheduler import Scheduler
from torch._inductor.select_algorithm import AlgorithmSelectorCache, ExternKernelCaller
from torch._inductor.utils import run_and_get_code

from torchblame.model.decisions.decision import choice_id, choice_in
from torchblame.model.decisions.kinds import Kind

pytestmark = pytest.mark.hooks


@pytest.fixture(autouse=True)
def last_template_wins(monkeypatch):
    def benchmark(name, input_nodes, layout, input_gen_fns, choices, **kwargs):
        return {each: 2.0 if isinstance(each, ExternKernelCaller) else 1 / (1 + i) for i, each in enumerate(choices)}

    monkeypatch.setattr(AlgorithmSelectorCache, "autotune", staticmethod(benchmark))
    monkeypatch.setattr(AlgorithmSelectorCache, "make_precompile_fn", lambda *args, **kwargs: dict)
    monkeypatch.setattr(Scheduler, "compile_kernel", lambda *args, **kwargs: (None, None))
    monkeypatch.setattr(Scheduler, "benchmark_fused_nodes", lambda *args: (1.0, ""))
    monkeypatch.setattr(Scheduler, "benchmark_codegened_module", lambda *args: (0.5, ""))


def layer(x, weight):
    hidden = x @ weight
    return hidden.relu()


@pytest.mark.parametrize("times_epilogues", [False, True])
def test_a_template_and_its_epilogue_can_be_switched_off(under, device, times_epilogues):
    x, weight = torch.randn(32, 32, device=device), torch.randn(32, 32, device=device)
    options = {
        "max_autotune_gemm": True,
        "max_autotune_gemm_backends": "ATEN,TRITON",
        "benchmark_epilogue_fusion": times_epilogues,
    }

    def code():
        result, (text,) = run_and_get_code(torch.compile(layer, options=options), x, weight)
        torch.testing.assert_close(result, layer(x, weight), rtol=1e-2, atol=1e-1)
        return text

    before, outcome = under(EVERYTHING, code)
    winner, epilogue = named(outcome, Kind.TEMPLATE), named(outcome, Kind.FUSION, "epilogue")
    assert (winner.name.startswith("triton_mm, BLOCK"), winner.source[0].line) == (True, line_of(layer, "@"))
    assert "tl.dot" in before
    assert "triton_poi" not in before

    assert "triton_poi" in under(EVERYTHING.without([epilogue.id]), code)[0]
    second = named(under(EVERYTHING.without([winner.id]), code)[1], Kind.TEMPLATE)
    assert choice_in(second.id) in set(winner.choices) - {choice_in(winner.id)}
    after, outcome = under(EVERYTHING.without(choice_id(winner.id, each) for each in winner.choices[1:]), code)
    assert "extern_kernels.mm" in after
    assert named(outcome, Kind.TEMPLATE).name == "ATen mm"
