"""Adds a projected sine encoding of the row number to a double-precision feature map."""
import torch
from torch import nn


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.norm = nn.Linear(8, 6), nn.LayerNorm(6)

    def forward(self, maps):
        valid = torch.ones(maps.shape[:3], dtype=torch.bool)
        rows = valid.cumsum(1, dtype=maps.dtype)
        rows = rows / (maps.shape[1] + 1e-6)
        phases = torch.stack([rows * 2**octave for octave in range(4)], -1)
        code = torch.cat([phases.sin(), phases.cos()], -1)
        return self.norm(maps + self.project(code))


torch.manual_seed(0)
model = Positions().double().eval()
maps = torch.randn(2, 5, 7, 6, dtype=torch.float64)
with torch.no_grad():
    expected = model(maps)
    actual = torch.compile(model)(maps)
torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
