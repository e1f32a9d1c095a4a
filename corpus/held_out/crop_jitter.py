"""Trains on variable-length clips with a random gain drawn from the augmenter's own generator."""
import random

import torch
import torch.nn.functional as F
from torch import nn


class Augmented(nn.Module):
    def __init__(self):
        super().__init__()
        self.rng, self.inp, self.head = random.Random(7), nn.Linear(4, 8), nn.Linear(8, 1)

    def forward(self, clip):
        clip = clip - clip.mean(0)
        gain = self.rng.randint(50, 150)
        hidden = F.silu(self.inp(clip * gain / 100))
        return self.head(hidden.amax(0)).square().sum()


def train(wrap):
    torch.manual_seed(0)
    model, losses = Augmented(), []
    optimizer, forward = torch.optim.SGD(model.parameters(), lr=0.05), wrap(model)
    for length in (6, 9, 7, 12, 5):
        optimizer.zero_grad()
        loss = forward(torch.randn(length, 4))
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


expected = train(lambda model: model)
actual = train(torch.compile)
torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
