"""Trains two summed tables under compiled autograd. A hook clips the gradient of one in place."""
import contextlib

import torch
from torch._dynamo import compiled_autograd

norms = []


def clip(gradient):
    norms.append(gradient.norm())
    limit = 0.1
    gradient.clamp_(-limit, limit)
    norms.append(gradient.norm())


def gradients(engine):
    torch.manual_seed(0)
    words, places = (torch.randn(5, 4, requires_grad=True) for _ in range(2))
    left, right = words.sin(), places.cos()
    words.register_hook(lambda gradient: gradient * 0.5)
    left.register_hook(clip)
    with engine:
        (left + right).square().sum().backward()
    return words.grad, places.grad


expected = gradients(contextlib.nullcontext())
actual = gradients(compiled_autograd._enable(torch.compile(backend="aot_eager")))
torch.testing.assert_close(actual, expected)
