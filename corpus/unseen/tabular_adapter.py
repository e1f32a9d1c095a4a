"""Feeds a table with more columns to a classifier that was trained for a fixed width."""
import torch
import torch.nn.functional as F
from torch import nn


class Adapter(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.width, self.body, self.head = width, nn.Linear(width, 16), nn.Linear(16, 3)

    def forward(self, table):
        table = torch.nan_to_num(table).clamp(-4, 4)
        squashed = torch.sign(table) * torch.log1p(table.abs())
        fitted = F.pad(squashed, (0, self.width - squashed.shape[1], 0, 0))
        hidden = F.gelu(self.body(fitted))
        return self.head(hidden).log_softmax(-1)


torch.manual_seed(0)
model = Adapter(10).eval()
table = torch.randn(6, 12)
with torch.no_grad():
    expected = model(table)
    actual = torch.compile(model)(table)
torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
