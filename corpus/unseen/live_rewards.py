"""Scores rollouts in a long-lived session whose reward can be edited without a restart."""
import torch


class Reward:
    def effort(self, actions):
        return actions.square().sum(-1)


def edited_effort(self, actions):
    return actions.abs().sum(-1)


def install(method, replacement):
    method.__code__ = replacement.__code__


def score(reward, states, actions):
    progress = states.diff(dim=1).norm(dim=-1)
    cost = reward.effort(actions)
    discount = 0.9 ** torch.arange(progress.shape[1])
    returns = ((progress - 0.3 * cost) * discount).sum(1)
    return returns - returns.mean()


torch.manual_seed(0)
reward, compiled = Reward(), torch.compile(score)
for episode in range(4):
    if episode == 2:
        install(Reward.effort, edited_effort)
    states, actions = torch.randn(5, 9, 3), torch.randn(5, 8, 2)
    expected = score(reward, states, actions)
    actual = compiled(reward, states, actions)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
