"""Trains an encoder that looks at a small corner glimpse and at the whole standardised feature map."""
import torch
import torch.nn.functional as F
from torch import nn


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.centre, self.spread = nn.Parameter(torch.randn(3, 1, 1)), nn.Parameter(torch.rand(3, 1, 1) + 0.5)
        self.head = nn.Linear(51, 4)

    def forward(self, maps):
        glimpse = F.interpolate(maps[:, :, :8, :8], size=(4, 4), mode="bilinear")
        maps.sub_(self.centre).div_(self.spread)
        overall = torch.tanh(maps).mean((2, 3))
        joined = torch.cat([glimpse.flatten(1), overall], 1)
        return self.head(F.silu(joined))


def gradients(wrap):
    torch.manual_seed(0)
    stem, encoder = nn.Conv2d(1, 3, 3, padding=1), Encoder()
    images, labels = torch.randn(2, 1, 16, 16), torch.tensor([1, 3])
    logits = wrap(encoder)(stem(images))
    F.cross_entropy(logits, labels).backward()
    return [p.grad for p in (*stem.parameters(), *encoder.parameters())]


expected = gradients(lambda model: model)
actual = gradients(torch.compile)
torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
