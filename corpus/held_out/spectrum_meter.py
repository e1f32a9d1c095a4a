"""Writes the magnitude spectrum of audio frames into a double-precision buffer."""
import torch


def meter(frames, window, levels):
    frames = frames - frames.mean(1, keepdim=True)
    spectrum = torch.fft.rfft(frames * window)
    torch.abs(spectrum, out=levels)
    decibels = 20 * torch.log10(levels + 1e-3)
    weights = levels / levels.sum(1, keepdim=True)
    centroid = (weights * torch.arange(17)).sum(1)
    return decibels.amax(1), centroid


torch.manual_seed(0)
frames, window = torch.randn(4, 32), torch.hann_window(32)
levels = torch.zeros(4, 17, dtype=torch.float64)
expected = meter(frames, window, levels.clone())
actual = torch.compile(meter)(frames, window, levels.clone())
torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
