"""Hand-written multi-head attention over image patches."""
import torch
from torch import nn


class Attention(nn.Module):
    def __init__(self, width=32, heads=4):
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x):
        b, t, c = x.shape
        h = self.norm(x)
        q = self.q(h).view(b, t, self.heads, -1).permute(0, 2, 1, 3)
        k = self.k(h).view(b, t, self.heads, -1).permute(0, 2, 3, 1)
        v = self.v(h).view(b, t, self.heads, -1).permute(0, 2, 1, 3)
        weights = (torch.matmul(q, k) * 0.35).softmax(dim=-1)
        mixed = torch.matmul(weights, v)
        x = x + self.out(mixed.transpose(1, 2).reshape(b, t, c))
        return torch.tanh(x).mean(1)


torch.manual_seed(0)
model, patches = Attention().eval(), torch.randn(2, 4, 32)
with torch.no_grad():
    expected = model(patches)
    actual = torch.compile(model)(patches)
torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
