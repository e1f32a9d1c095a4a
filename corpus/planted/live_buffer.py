"""Inductor forgets that a fallback returns a view, and reuses the buffer behind it."""

import torch
from torch._inductor import ir

ir.FallbackKernel.get_inputs_that_alias_output = lambda self: []


def spectrum(x, w):
    pairs = x @ w
    numbers = torch.view_as_complex(pairs.view(8, 4, 2))
    gain = (pairs.sin() @ w).mean()
    return torch.fft.fft(numbers * gain).abs()


torch.manual_seed(0)
x, w = torch.randn(8, 8), torch.randn(8, 8)
torch.testing.assert_close(torch.compile(spectrum)(x, w), spectrum(x, w), rtol=1e-4, atol=1e-4)
