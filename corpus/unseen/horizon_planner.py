"""Moves observers so that the lowest of three beacons that each one sees rises towards a target angle."""
import torch
import torch.nn.functional as F


def objective(heights, beacons, distances):
    rise = beacons - heights
    elevation = torch.atan2(rise, distances)
    lowest = elevation.amin(-1)
    shortfall = F.softplus(0.3 - lowest)
    return shortfall.sum() + 0.01 * heights.square().sum()


def gradient(loss):
    torch.manual_seed(0)
    heights = torch.randn(64, 1, requires_grad=True)
    beacons, distances = torch.randn(64, 3) + 1, torch.rand(64, 3) + 0.5
    value = loss(heights, beacons, distances)
    value.backward()
    return value.detach(), heights.grad


expected_value, expected_grad = gradient(objective)
actual_value, actual_grad = gradient(torch.compile(objective))
torch.testing.assert_close(actual_value, expected_value, rtol=1e-4, atol=1e-4)
torch.testing.assert_close(actual_grad, expected_grad, rtol=1e-4, atol=1e-4)
