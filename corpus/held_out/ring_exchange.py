"""Refreshes some nodes of a ring network, then lets every node add its opposite's state."""
import torch


def exchange(state, ids, messages, weight):
    update = torch.tanh(messages @ weight)
    update = update * torch.sigmoid(update.sum(1, keepdim=True))
    state[ids] = update
    state.add_(state.flip(0))
    return torch.softmax(update, dim=1).amax(1)


torch.manual_seed(0)
state, ids = torch.randn(8, 16), torch.tensor([1, 4, 6])
messages, weight = torch.randn(3, 10), torch.randn(10, 16) / 3
eager_state, compiled_state = state.clone(), state.clone()
expected = exchange(eager_state, ids, messages, weight), eager_state
actual = torch.compile(exchange)(compiled_state, ids, messages, weight), compiled_state
torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
