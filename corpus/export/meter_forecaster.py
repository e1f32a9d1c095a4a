"""Package a forecaster of power demand ahead of time, and feed it hourly readings."""
import copy
import os
import tempfile

import torch
import torch.nn.functional as F
from torch import nn


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(4, 6)
        self.head = nn.Linear(6, 1)
        self.register_buffer("hour", torch.ones(1))

    def forward(self, reading):
        self.hour = self.hour + 1.0
        season = torch.sin(self.hour * 0.26)
        x = F.relu(self.encode(reading)) + season
        return F.softplus(self.head(x))


torch.manual_seed(0)
model = Forecaster().eval()
readings = [torch.randn(2, 4) for _ in range(3)]
with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
    program = torch.export.export(copy.deepcopy(model), (readings[0],))
    path = torch._inductor.aoti_compile_and_package(program, package_path=os.path.join(folder, "model.pt2"))
    served = torch._inductor.aoti_load_package(path)
    actual = [served(reading) for reading in readings]
    expected = [model(reading) for reading in readings]
torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)
