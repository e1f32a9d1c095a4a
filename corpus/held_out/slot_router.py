"""Routes tokens to experts; a mask built by indexing lists the experts each token may use."""
import torch
import torch.nn.functional as F
from torch import nn


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.experts = nn.Linear(6, 16), nn.Linear(8, 3)

    def forward(self, tokens, active):
        h = F.elu(self.embed(tokens))
        scores = h[:, :8].tanh()
        allowed = torch.arange(active)
        mask = torch.full(scores.shape, -10000.0)
        mask[allowed.unsqueeze(0), allowed.unsqueeze(1)] = 0
        weights = torch.softmax(scores + mask, dim=-1)
        return self.experts(weights * h[:, 8:]).log_softmax(-1)


torch.manual_seed(0)
model, tokens = Router().eval(), torch.randn(8, 6)
with torch.no_grad():
    expected = model(tokens, 8)
    actual = torch.compile(model)(tokens, 8)
torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
