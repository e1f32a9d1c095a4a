"""One functional training step for a layer with straight-through weight rounding."""
import torch


class RoundThrough(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return torch.round(x * 8) / 8

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return grad


def loss(weight, x, y):
    rounded = RoundThrough.apply(weight).clamp(-1, 1)
    prediction = torch.tanh(x @ rounded)
    return (prediction - y).square().mean() + 0.01 * weight.square().sum()


def step(weight, x, y):
    grad = torch.func.grad(loss)(weight, x, y)
    return weight - 0.5 * grad


torch.manual_seed(0)
weight, x, y = torch.randn(8, 3) / 3, torch.randn(10, 8), torch.rand(10, 3)
expected = step(weight, x, y)
actual = torch.compile(step)(weight, x, y)
torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
