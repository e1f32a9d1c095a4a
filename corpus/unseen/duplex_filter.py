"""Filters a stream of audio blocks that belong to the two directions of a call in turn."""
import torch
import torch.nn.functional as F


class Direction:
    def __init__(self, name):
        self.name = name


class Line:
    def __init__(self):
        self.up, self.down = Direction("up"), Direction("down")
        self.active = self.up


def process(block, taps, line):
    block = block - block.mean(-1, keepdim=True)
    smooth = F.conv1d(block, taps, padding=2)
    if line.active is line.up:
        shaped, line.active = torch.tanh(2 * smooth), line.down
    else:
        shaped, line.active = 0.5 * smooth, line.up
    return shaped / (1 + shaped.abs().amax(-1, keepdim=True))


def stream(step):
    torch.manual_seed(0)
    line, taps = Line(), torch.randn(1, 1, 5) / 3
    return torch.stack([step(block, taps, line) for block in torch.randn(6, 2, 1, 32)])


expected = stream(process)
actual = stream(torch.compile(process))
torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
