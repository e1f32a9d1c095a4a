"""Measures the loudness of overlapping frames in the left channel of interleaved stereo samples."""
import torch

FRAME, HOP, COUNT = 16, 8, 5


def loudness(channel, gain):
    window = torch.hann_window(FRAME)
    step = channel.stride(0)
    channel.mul_(gain)
    frames = torch.as_strided_copy(channel, (COUNT, FRAME), (HOP * step, step))
    centred = frames - frames.mean(1, keepdim=True)
    power = (centred * window).square().mean(1)
    return 10 * torch.log10(power + 1e-6)


def measure(meter):
    torch.manual_seed(0)
    levels = []
    for _ in range(2):
        samples = torch.randn(256)
        levels.append(meter(samples[::2], torch.tensor(0.8)))
    return torch.stack(levels)


expected = measure(loudness)
actual = measure(torch.compile(loudness))
torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
