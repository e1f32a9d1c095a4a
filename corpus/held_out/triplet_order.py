"""A set loss over the first eight embeddings of a batch, visited in random order."""
import torch
import torch.nn.functional as F


def spread(x, weight):
    embedded = F.normalize(torch.tanh(x @ weight), dim=1)
    order = torch.randperm(8)
    anchors = embedded[order]
    similarity = anchors @ embedded.t()
    hardest = torch.logsumexp(similarity * 4, dim=1)
    return hardest.mean() + embedded.mean(0).square().sum()


torch.manual_seed(0)
x, weight = torch.randn(20, 12), torch.randn(12, 6) / 3
expected = spread(x, weight)
actual = torch.compile(spread)(x, weight)
torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
