"""Mixed-precision training of a regression head that is kept in float32."""
import torch
from torch import nn


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.project = nn.LayerNorm(32), nn.Linear(32, 4)

    def forward(self, features, target):
        features = torch.tanh(self.norm(features.float()))
        with torch.autocast("cpu", enabled=False):
            prediction = self.project(features)
        return (prediction - target).square().sum(1).mean()


def train(wrap):
    torch.manual_seed(0)
    backbone, head = nn.Linear(12, 32).requires_grad_(False), Head()
    optimizer, loss_fn, grads = torch.optim.SGD(head.parameters(), lr=0.01), wrap(head), []
    for x, target in zip(torch.randn(3, 16, 12), 20 * torch.randn(3, 16, 4)):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = loss_fn(backbone(x), target)
        loss.backward()
        grads.append(head.project.weight.grad.clone())
        optimizer.step()
    return torch.stack(grads)


expected = train(lambda head: head)
actual = train(torch.compile)
torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
