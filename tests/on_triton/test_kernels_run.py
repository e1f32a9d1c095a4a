import torch
from planting import EVERYTHING
from torch._inductor.utils import run_and_get_code


def test_inductor_generates_triton_that_computes_what_eager_does(under, device):
    x = torch.randn(4, 40, device=device)
    (result, (code,)), _ = under(EVERYTHING, lambda: run_and_get_code(torch.compile(lambda x: x.sin().sum(-1)), x))
    assert "@triton.jit" in code
    torch.testing.assert_close(result, x.sin().sum(-1))
