"""Finds the strongest return in each cell of a range-Doppler radar map."""
import torch
import torch.nn.functional as F


def peaks(sweeps, gain):
    maps = sweeps.transpose(2, 3)
    strength, where = F.max_pool2d(maps, 6, return_indices=True)
    floor = maps.abs().mean((2, 3), keepdim=True)
    confidence = torch.sigmoid(gain * (strength - floor))
    distance = (where // 12).float() * 1.5
    speed = (where % 12).float() - 6.0
    return confidence, torch.hypot(distance, speed)


torch.manual_seed(0)
sweeps, gain = torch.randn(2, 4, 12, 12), torch.rand(4, 1, 1)
expected = peaks(sweeps, gain)
actual = torch.compile(peaks)(sweeps, gain)
torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
