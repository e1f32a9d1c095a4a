"""Rescales thin feature strips before a per-row read-out."""
import torch
import torch.nn.functional as F


def read_out(strips, kernel):
    x = F.leaky_relu(F.conv2d(strips, kernel, padding=1), 0.1)
    x = x - x.mean((2, 3), keepdim=True)
    x = F.interpolate(x, scale_factor=(1.3, 1.5), mode="nearest")
    attention = torch.softmax(x, dim=3)
    rows = (attention * x).sum(3)
    return torch.tanh(rows).flatten(1)


torch.manual_seed(0)
strips, kernel = torch.randn(2, 2, 3, 8), torch.randn(3, 2, 3, 3) / 4
expected = read_out(strips, kernel)
actual = torch.compile(read_out)(strips, kernel)
torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
