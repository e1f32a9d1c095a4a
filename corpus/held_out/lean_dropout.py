"""Trains with a small activation budget, and checks the output gain's gradient against its closed form."""
import torch
import torch._functorch.config
import torch.nn.functional as F
from torch import nn

torch._functorch.config.activation_memory_budget = 0.0


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)
        self.gain = nn.Parameter(torch.ones(16))

    def forward(self, x):
        hidden = F.silu(self.up(self.norm(x)))
        hidden = F.dropout(hidden, 0.3, self.training)
        return (x + self.down(hidden)) * self.gain


torch.manual_seed(0)
model = Block()
forward = torch.compile(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
actual, expected = [], []
for x in torch.randn(3, 8, 16):
    optimizer.zero_grad()
    out = forward(x)
    out.square().mean().backward()
    actual.append(model.gain.grad.clone())
    # The output is linear in the gain, so this holds whatever random numbers were drawn.
    expected.append((2 * out.square().sum(0) / out.numel() / model.gain).detach())
    optimizer.step()
torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
