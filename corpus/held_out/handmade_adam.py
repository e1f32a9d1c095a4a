"""Fits a linear model with a hand-written, compiled Adam step."""
import torch


def adam(param, grad, mean, square, count):
    count.add_(1)
    mean.mul_(0.9).add_(grad, alpha=0.1)
    square.mul_(0.999).addcmul_(grad, grad, value=0.001)
    step = count.item()
    rate = 0.05 / (1 - 0.9**step)
    scale = (square.sqrt() / (1 - 0.999**step) ** 0.5).add_(1e-8)
    param.addcdiv_(mean, scale, value=-rate)


def fit(step):
    torch.manual_seed(0)
    x, y, weight = torch.randn(32, 8), torch.randn(32, 4), torch.randn(8, 4)
    mean, square, count = torch.zeros(8, 4), torch.zeros(8, 4), torch.tensor(0.0)
    for _ in range(6):
        grad = x.T @ (x @ weight - y) / len(x)
        step(weight, grad, mean, square, count)
    return weight


expected = fit(adam)
actual = fit(torch.compile(adam))
torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
