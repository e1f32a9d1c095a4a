"""Mixes a channels-last feature map with its own transpose, both padded to a cube."""
import torch
import torch.nn.functional as F


def mix(x):
    v = F.gelu(x * 0.5)
    columns = F.pad(v.permute(3, 2, 1, 0), (0, 0, 0, 10), value=0.5)
    rows = F.pad(v, (0, 0, 0, 0, 0, 10), value=0.5)
    mixed = torch.matmul(rows, columns)
    energy = x.square().mean().sqrt()
    return mixed, torch.log1p(energy)


torch.manual_seed(0)
x = torch.randn(1, 8, 18, 18).contiguous(memory_format=torch.channels_last)
expected = mix(x)
actual = torch.compile(mix)(x)
torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
