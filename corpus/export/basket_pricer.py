"""Export a model that suggests a discount for each item in a shopping basket of any size."""
import torch
import torch.nn.functional as F
from torch import nn


class Pricer(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(7, 10)
        self.mix = nn.Linear(10, 10)
        self.head = nn.Linear(10, 1)

    def forward(self, items):
        x = F.elu(self.encode(items))
        context = torch.tanh(self.mix(x)).sum(0) / len(x)
        x = F.layer_norm(x + context, (10,))
        return 0.3 * torch.sigmoid(self.head(x)).squeeze(-1)


torch.manual_seed(0)
model = Pricer().eval()
program = torch.export.export(model, (torch.randn(5, 7),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
served = program.module()
for count in (5, 8, 3):
    basket = torch.randn(count, 7)
    torch.testing.assert_close(served(basket), model(basket))
