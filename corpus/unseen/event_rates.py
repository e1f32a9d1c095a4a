"""Turns time-stamped events into a time axis and a decayed activity level for each second."""
import torch

NANOSECONDS = 1_000_000_000


def activity(stamps, weights):
    strength = torch.softmax(weights, 0)
    seconds = torch.arange(11)
    ticks = seconds * NANOSECONDS
    age = (ticks[:, None] - stamps).double() / NANOSECONDS
    decay = torch.where(age >= 0, torch.exp(-age.abs() / 2), 0.0)
    level = (decay * strength).sum(1)
    relative = level / level.amax()
    return ticks, torch.log1p(relative)


torch.manual_seed(0)
compiled = torch.compile(activity)
for _ in range(2):
    stamps = torch.randint(0, 10 * NANOSECONDS, (40,)).sort().values
    weights = torch.randn(40)
    expected = activity(stamps, weights)
    actual = compiled(stamps, weights)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
