"""Input gradient of a small scoring head over channels-last CT volumes."""
import torch
import torch.nn.functional as F


def head(volume, scale, weight):
    x = torch.tanh(volume * scale)
    x = F.adaptive_max_pool3d(x, (2, 3, 5))
    x = F.softplus(x).flatten(1)
    logits = x @ weight
    return torch.logsumexp(logits, dim=1).sum()


def gradient(fn):
    leaf = volume.clone().requires_grad_()
    fn(leaf, scale, weight).backward()
    return leaf.grad


torch.manual_seed(0)
volume = torch.randn(2, 4, 4, 6, 10).contiguous(memory_format=torch.channels_last_3d)
scale, weight = torch.rand(4, 1, 1, 1) + 0.2, torch.randn(120, 3) / 4
expected = gradient(head)
actual = gradient(torch.compile(head))
torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
