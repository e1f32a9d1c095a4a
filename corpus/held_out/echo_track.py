"""Turns a block of multichannel audio into one slowed-down, reversed echo track."""
import torch


def echo(block, gains):
    block = torch.tanh(block * gains)
    block = block - block.mean(1, keepdim=True)
    samples = (block.t() * 0.8).flatten()
    slowed = samples.repeat_interleave(2)
    backwards = slowed.flip(0)
    fade = torch.exp(-0.02 * torch.arange(backwards.numel()))
    return (backwards * fade).clamp(-1, 1)


torch.manual_seed(0)
block, gains = torch.randn(6, 6), torch.rand(6, 1) + 0.5
expected = echo(block, gains)
actual = torch.compile(echo, dynamic=True)(block, gains)
torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
