"""Inductor drops the layout constraints of a user's Triton kernel, which takes its rows to be contiguous."""

import torch
import triton
import triton.language as tl
from torch import nn
from torch._inductor import graph

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    import triton_on_cpu  # noqa: F401

graph.constrain_to_fake_tensors = lambda args, kwargs, *examples, **options: (args, kwargs)


@triton.jit
def running_sum(rows, sums, LENGTH: tl.constexpr):
    index = tl.program_id(0) * LENGTH + tl.arange(0, LENGTH)
    tl.store(sums + index, tl.cumsum(tl.load(rows + index), 0))


class Scan(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Linear(12, 8), nn.Linear(8, 12)

    def forward(self, x):
        channels = self.inner(x).tanh().t().contiguous()
        sums = x.new_empty(channels.shape)
        running_sum[(len(channels),)](channels, sums, LENGTH=len(x))
        return x + self.outer(sums.t().relu())


torch.manual_seed(0)
model, x = Scan().to(DEVICE), torch.randn(16, 12, device=DEVICE)
with torch.no_grad():
    torch.testing.assert_close(torch.compile(model)(x), model(x), rtol=1e-4, atol=1e-5)
