"""Save a model that predicts travel times between depots, and load it for serving."""
import io

import torch
import torch.nn.functional as F
from torch import nn


class Planner(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(5, 8)
        self.norm = nn.LayerNorm(8)
        self.head = nn.Linear(8, 1)

    def forward(self, depots):
        x = self.norm(F.relu(self.encode(depots)))
        minutes = {}
        for start, end in ((0, 1), (1, 2), (2, 0)):
            leg = F.softplus(self.head(x[:, end] - x[:, start]))
            minutes[start, end] = 60 * leg.squeeze(-1)
        return minutes


torch.manual_seed(0)
model = Planner().eval()
depots = torch.randn(4, 3, 5)
program = torch.export.export(model, (depots,))
archive = io.BytesIO()
torch.export.save(program, archive)
archive.seek(0)
served = torch.export.load(archive).module()
torch.testing.assert_close(served(depots), model(depots))
