"""Package a model that marks warm regions in frames of a small thermal sensor."""
import os
import tempfile

import torch
import torch.nn.functional as F
from torch import nn


class Mapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(1, 2, 1, 1) + 0.5)
        self.head = nn.Conv2d(2, 1, 1)

    def forward(self, frame):
        x = torch.tanh(frame * self.gain)
        x = x - x.mean((2, 3), keepdim=True)
        x = F.interpolate(x, scale_factor=(1.2, 1.5), mode="nearest")
        return torch.sigmoid(self.head(F.relu(x)))


torch.manual_seed(0)
model = Mapper().eval()
frame = torch.randn(1, 2, 4, 8)
with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
    program = torch.export.export(model, (frame,))
    path = torch._inductor.aoti_compile_and_package(program, package_path=os.path.join(folder, "model.pt2"))
    served = torch._inductor.aoti_load_package(path)
    actual, expected = served(frame), model(frame)
torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)
