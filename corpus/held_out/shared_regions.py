"""Trains a stack of identical blocks, compiled once as a nested region."""
import torch
import torch.nn.functional as F
from torch import nn


@torch.compiler.nested_compile_region
def block(x, gain):
    scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-5)
    return x * scale * gain


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.inp, self.head = nn.Linear(6, 16), nn.Linear(16, 2)
        self.gain = nn.Parameter(torch.rand(16) + 0.5)

    def forward(self, x):
        h = self.inp(x)
        for _ in range(3):
            h = block(h, self.gain)
        return self.head(F.gelu(h))


def train(wrap):
    torch.manual_seed(0)
    model = Stack()
    optimizer, forward = torch.optim.SGD(model.parameters(), lr=0.1), wrap(model)
    for x in torch.randn(3, 8, 6):
        optimizer.zero_grad()
        F.mse_loss(forward(x), x[:, :2]).backward()
        optimizer.step()
    return model.state_dict()


expected = train(lambda model: model)
actual = train(torch.compile)
torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
