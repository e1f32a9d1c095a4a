"""Lower a classifier of sleep stages to core ATen for a wearable device."""
import torch
import torch.nn.functional as F
from torch import nn

LEVEL, SPREAD = torch.zeros(6), torch.ones(6)


class Stager(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Conv1d(2, 6, 5, padding=2)
        self.head = nn.Linear(6, 4)

    def forward(self, signal):
        x = self.front(signal.clamp(-4, 4))
        x = F.instance_norm(x, LEVEL, SPREAD, momentum=0.05)
        x = F.max_pool1d(F.leaky_relu(x), 2)
        return self.head(x.mean(-1)).softmax(-1)


torch.manual_seed(0)
model = Stager().eval()
signal = torch.randn(3, 2, 20)
with torch.no_grad():
    expected = model(signal)
    program = torch.export.export(model, (signal,))
    served = program.run_decompositions().module()
    torch.testing.assert_close(served(signal), expected)
