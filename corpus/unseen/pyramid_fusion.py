"""Fuses three smoothed versions of a signal, led by the one that suits the signal's length."""
import torch
import torch.nn.functional as F
from torch import nn


class Fusion(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv1d(2, 8, 3, padding=1), nn.Linear(8, 3)

    def forward(self, signal):
        hidden = F.gelu(self.stem(signal))
        levels = [F.avg_pool1d(hidden, width, 1, width // 2) for width in (3, 5, 9)]
        lead = levels.pop(signal.shape[-1] // 32)
        context = torch.stack(levels).mean(0)
        fused = lead * torch.sigmoid(context)
        return self.head(fused.mean(-1)).softmax(-1)


torch.manual_seed(0)
model = Fusion().eval()
compiled = torch.compile(model)
with torch.no_grad():
    for length in (24, 24, 40, 72):
        signal = torch.randn(4, 2, length)
        expected = model(signal)
        actual = compiled(signal)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
