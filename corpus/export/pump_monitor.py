"""Lower a streaming monitor of pump vibration to core ATen, and feed it readings one at a time."""
import copy

import torch
import torch.nn.functional as F
from torch import nn


class Monitor(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(6, 8)
        self.head = nn.Linear(16, 2)
        self.register_buffer("last", torch.zeros(1, 8))
        self.register_buffer("older", torch.zeros(1, 8))

    def forward(self, reading):
        now = F.silu(self.encode(reading.clamp(-3, 3)))
        speed = now - self.last
        bend = now - 2 * self.last + self.older
        self.older.copy_(self.last)
        self.last.copy_(now)
        return self.head(torch.cat([speed, bend], -1)).softmax(-1)


torch.manual_seed(0)
model = Monitor().eval()
readings = torch.randn(4, 1, 6)
with torch.no_grad():
    program = torch.export.export(copy.deepcopy(model), (readings[0],))
    served = program.run_decompositions().module()
    actual = [served(reading) for reading in readings]
    expected = [model(reading) for reading in readings]
torch.testing.assert_close(actual, expected)
