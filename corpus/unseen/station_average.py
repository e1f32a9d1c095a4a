"""Averages calibrated weather readings over the stations that delivered a usable value."""
import torch


def regional(readings, slope, offset):
    calibrated = readings * slope + offset
    residue = calibrated * 0
    usable = residue == 0
    kept = torch.where(usable, calibrated, 0.0)
    count = usable.sum(1).clamp(min=1)
    mean = kept.sum(1) / count
    return torch.tanh(mean / 30)


def report(summary):
    torch.manual_seed(0)
    slope, offset = 1 + torch.randn(12) / 20, torch.randn(12) / 5
    readings = 15 + 5 * torch.randn(6, 12)
    readings[1, 4] = readings[3, 9] = float("inf")
    return summary(readings, slope, offset)


expected = report(regional)
actual = report(torch.compile(regional))
torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
