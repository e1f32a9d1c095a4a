"""Export a model that tags recipes by comparing their ingredients with learned prototypes."""
import torch
import torch.nn.functional as F
from torch import nn


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.ingredients = nn.Embedding(40, 10)
        self.project = nn.Linear(10, 8)
        self.prototypes = nn.Parameter(torch.randn(8, 5))

    def forward(self, ids):
        x = self.ingredients(ids).mean(1)
        x = F.normalize(F.gelu(self.project(x)), dim=-1)
        scores = torch.mm(x, self.prototypes.data)
        return torch.sigmoid(2 * scores - 0.5)


torch.manual_seed(0)
model = Tagger().eval()
ids = torch.randint(0, 40, (3, 6))
expected = model(ids)
served = torch.export.export(model, (ids,)).module()
torch.testing.assert_close(served(ids), expected)
