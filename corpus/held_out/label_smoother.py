"""Scores a classifier with a label-smoothing loss."""
import torch


def score(features, weight, labels):
    hidden = torch.relu(features - features.mean(0))
    log_probs = torch.log_softmax(hidden @ weight, dim=1)
    prior = torch.Tensor(log_probs.size())
    prior.fill_(0.1)
    smoothing = prior.sum() * log_probs.mean() / len(labels)
    picked = log_probs.gather(1, labels[:, None]).squeeze(1)
    return -(0.5 * picked + smoothing)


torch.manual_seed(0)
features, weight = torch.randn(6, 12), torch.randn(12, 5) / 3
labels = torch.randint(0, 5, (6,))
expected = score(features, weight, labels)
actual = torch.compile(score)(features, weight, labels)
torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
