"""A compiled momentum optimizer that also pulls convolution filters towards top-bottom symmetry."""
import torch
import torch.nn.functional as F
from torch import nn


@torch.no_grad()
def update(params, grads, velocity):
    torch._foreach_mul_(velocity, 0.9)
    torch._foreach_add_(velocity, grads)
    steps = [v.clamp(-1, 1) * 0.05 for v in velocity]
    pulls = [0.2 * (p.flip(2) - p) - s for p, s in zip(params, steps)]
    torch._foreach_add_(params, pulls)
    return torch.stack([g.norm() for g in grads]).sum()


def train(step):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 4, 3, bias=False), nn.ReLU(), nn.Conv2d(4, 1, 3, bias=False))
    params = list(model.parameters())
    velocity = [torch.zeros_like(p) for p in params]
    for x in torch.randn(4, 6, 2, 8, 8):
        model.zero_grad()
        F.mse_loss(model(x), x[:, :1, 2:-2, 2:-2]).backward()
        step(params, [p.grad for p in params], velocity)
    return [p.detach() for p in params]


expected = train(update)
actual = train(torch.compile(update))
torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
