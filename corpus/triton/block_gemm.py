"""A matmul template skips the last step over K in the block size that wins autotuning. Its other sizes are right."""

import torch
from torch import nn
from torch._inductor.select_algorithm import AlgorithmSelectorCache, PartialRender

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    import triton_on_cpu  # noqa: F401

finalize = PartialRender.finalize_remaining


def one_step_short(*args):
    code = finalize(*args)
    return code.replace("tl.cdiv(K, BLOCK_K)", "K // BLOCK_K - 1") if "BLOCK_K : tl.constexpr = 16" in code else code


def timed(name, input_nodes, layout, input_gen_fns, choices, **kwargs):
    return {choice: 1.0 if "BLOCK_K=16" in choice.description else 2.0 for choice in choices}


PartialRender.finalize_remaining = one_step_short
AlgorithmSelectorCache.autotune = staticmethod(timed)
AlgorithmSelectorCache.make_precompile_fn = lambda *args, **kwargs: dict


class Project(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(32, 32, bias=False)

    def forward(self, x):
        h = torch.tanh(x)
        h = self.out(h)
        return h.relu()


torch.manual_seed(0)
model, x = Project().to(DEVICE), torch.randn(32, 32, device=DEVICE)
options = {"max_autotune_gemm": True, "max_autotune_gemm_backends": "ATEN,TRITON", "benchmark_epilogue_fusion": False}
with torch.no_grad():
    torch.testing.assert_close(torch.compile(model, options=options)(x), model(x), rtol=1e-3, atol=1e-3)
