"""A kernel adds to its output instead of setting it, so it shows what a reused buffer held. Reuse is not to blame."""

import torch
from torch._inductor.kernel import bmm  # noqa: F401  It registers the kernel that is replaced below.
from torch._inductor.select_algorithm import extern_kernels

extern_kernels.bmm = lambda left, right, *, out: out.baddbmm_(left, right)


def mixed(x, w):
    hidden = x @ w @ w.t()
    blocks = hidden.view(4, 256, 256)
    return torch.bmm(blocks, blocks)


torch.manual_seed(0)
x, w = torch.randn(512, 512), torch.randn(512, 512) / 32
torch.testing.assert_close(torch.compile(mixed)(x, w), mixed(x, w), rtol=1e-3, atol=1e-3)
