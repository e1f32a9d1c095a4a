"""A looped reduction leaves out its last, partial block. It shows only in the backward, in the sum for a bias."""

import torch
from torch import nn
from torch._inductor.codegen.triton import TritonKernel

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    import triton_on_cpu  # noqa: F401

generate = TritonKernel.codegen_kernel
TritonKernel.codegen_kernel = lambda *args, **kwargs: generate(*args, **kwargs).replace(
    "(0, r0_numel, R0_BLOCK)", "(0, r0_numel - r0_numel % R0_BLOCK, R0_BLOCK)"
)


class Shift(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(6))

    def forward(self, x):
        moved = x + self.offset
        return torch.tanh(moved).square().mean(-1)


def gradient(model, x):
    return torch.autograd.grad(model(x).sum(), list(model.parameters()))


torch.manual_seed(0)
model, x = Shift().to(DEVICE), torch.randn(101, 6, device=DEVICE)
torch.testing.assert_close(gradient(torch.compile(model), x), gradient(model, x), rtol=1e-4, atol=1e-5)
