"""A recurrent recommender that remembers the hidden state of its three most recently seen users."""
from collections import OrderedDict

import torch
from torch import nn


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.score = nn.Linear(8, 12), nn.Linear(12, 5)

    def forward(self, memory, user, click):
        state = memory[user]
        memory.move_to_end(user)
        update = torch.tanh(self.read(click))
        state.mul_(0.8).add_(update)
        return self.score(state / (1 + state.norm())).log_softmax(-1)


@torch.no_grad()
def serve(model, clicks):
    memory, scores = OrderedDict(), []
    for user, click in zip(["ann", "bob", "cy", "ann", "dee", "ann"], clicks):
        if user not in memory:
            memory[user] = torch.zeros(12)
        if len(memory) > 3:
            memory.popitem(last=False)
        scores.append(model(memory, user, click))
    return torch.stack(scores)


torch.manual_seed(0)
model, clicks = Recommender().eval(), torch.randn(6, 8)
expected = serve(model, clicks)
actual = serve(torch.compile(model), clicks)
torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
