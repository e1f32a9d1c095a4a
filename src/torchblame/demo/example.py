"""A small model whose compiled output differs from eager.

So that it fails on every version of torch, the fault is planted: Inductor is made to lower erf as tanh. The model
never calls erf by name, and nothing in the error says where to look.
"""

import torch
from torch import nn
from torch._inductor.lowering import lowerings

lowerings[torch.ops.aten.erf.default] = lowerings[torch.ops.aten.tanh.default]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(16)
        self.expand = nn.Linear(16, 48)
        self.activate = nn.GELU()
        self.shrink = nn.Linear(48, 16)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = self.expand(self.norm(x))
        hidden = self.activate(hidden)  # goes wrong here
        gate = torch.sigmoid(x.mean(-1, keepdim=True))
        return x + gate * self.shrink(hidden)


if __name__ == "__main__":
    torch.manual_seed(0)
    model, batch = Block(), torch.randn(8, 16)
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(model)(batch), model(batch), rtol=1e-4, atol=1e-4)
