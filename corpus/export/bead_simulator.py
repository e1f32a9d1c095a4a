"""Export a model that gives the energy of a chain of beads and the force on each bead."""
import torch
import torch.nn.functional as F
from torch import nn


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.stiffness = nn.Parameter(torch.rand(5) + 1)
        self.rest = nn.Parameter(torch.rand(5))

    def forward(self, positions):
        positions = positions.detach().requires_grad_()
        bonds = positions[1:] - positions[:-1]
        lengths = (bonds * bonds).sum(-1).sqrt()
        stretch = lengths - self.rest
        energy = (F.softplus(self.stiffness) * stretch * stretch).sum()
        (slope,) = torch.autograd.grad(energy, positions)
        return energy.detach(), -slope


torch.manual_seed(0)
model = Chain().eval()
positions = torch.randn(6, 3)
expected = model(positions)
served = torch.export.export(model, (positions,)).module()
torch.testing.assert_close(served(positions), expected)
