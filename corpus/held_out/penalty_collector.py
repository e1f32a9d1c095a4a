"""Trains a network whose layers report activation penalties through a small helper object."""
import torch
import torch.nn.functional as F
from torch import nn


def make_forward(model):
    penalties = []

    class Tap:
        def record(self, hidden):
            penalties.append(hidden.square().mean())

    def forward(x):
        tap = Tap()
        hidden = F.gelu(model[0](x))
        tap.record(hidden)
        hidden = F.layer_norm(hidden, (16,))
        return model[1](hidden).squeeze(1)

    return forward, penalties


def train(wrap):
    torch.manual_seed(0)
    model = nn.ModuleList([nn.Linear(6, 16), nn.Linear(16, 1)])
    forward, penalties = make_forward(model)
    forward, optimizer = wrap(forward), torch.optim.SGD(model.parameters(), lr=0.1)
    for x in torch.randn(3, 10, 6):
        optimizer.zero_grad()
        penalties.clear()
        loss = F.mse_loss(forward(x), x.sum(1).sin())
        (loss + sum(penalties)).backward()
        optimizer.step()
    return model.state_dict()


expected = train(lambda forward: forward)
actual = train(torch.compile)
torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
