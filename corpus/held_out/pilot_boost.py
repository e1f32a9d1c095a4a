"""Boosts the pilot symbols at the head of each radio frame and measures the power."""
import torch


def transmit(bits, mixer):
    symbols = torch.tanh((2.0 * bits - 1.0) @ mixer)
    symbols = symbols - symbols.mean(1, keepdim=True)
    pilots = symbols.unfold(1, 2, 8)
    pilots.mul_(1.5)
    shaped = symbols + 0.25 * symbols.roll(1, 1)
    power = shaped.square().mean(1)
    return shaped.clamp(-2, 2), torch.log10(power + 1e-6)


torch.manual_seed(0)
bits, mixer = torch.randint(0, 2, (4, 12)).float(), torch.randn(12, 32) / 3
expected = transmit(bits, mixer)
actual = torch.compile(transmit)(bits, mixer)
torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
