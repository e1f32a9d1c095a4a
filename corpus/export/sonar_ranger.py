"""Save a model that finds echoes of a known pulse in sonar returns, and load it for serving."""
import io

import torch
import torch.nn.functional as F
from torch import nn


class Ranger(nn.Module):
    def __init__(self):
        super().__init__()
        pulse = torch.sin(torch.linspace(0, 4, 32) ** 2)
        self.register_buffer("window", torch.hann_window(32))
        self.register_buffer("template", torch.fft.rfft(pulse).conj())
        self.head = nn.Linear(32, 5)

    def forward(self, echo):
        echo = (echo - echo.mean(-1, keepdim=True)) * self.window
        match = torch.fft.irfft(torch.fft.rfft(echo) * self.template)
        return F.log_softmax(self.head(torch.log1p(match.abs())), -1)


torch.manual_seed(0)
model = Ranger().eval()
echo = torch.randn(3, 32)
program = torch.export.export(model, (echo,))
archive = io.BytesIO()
torch.export.save(program, archive)
archive.seek(0)
served = torch.export.load(archive).module()
torch.testing.assert_close(served(echo), model(echo))
