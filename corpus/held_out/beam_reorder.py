"""Beam search step that reorders the decoder state with a custom row-copy kernel."""
import torch
from torch import nn


@torch.library.custom_op("beams::take_rows", mutates_args=("dst",))
def take_rows(src: torch.Tensor, rows: torch.Tensor, dst: torch.Tensor) -> None:
    for i, row in enumerate(rows.tolist()):
        dst[i] = src[row]


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.inp, self.vocab = nn.Linear(8, 16), nn.Linear(16, 10)

    def forward(self, state, parents, token):
        drive = torch.sigmoid(self.inp(token))
        previous = state.clone()
        take_rows(previous, parents, state)
        hidden = torch.tanh(state + drive)
        return self.vocab(hidden).log_softmax(-1)


@torch.no_grad()
def search(model):
    torch.manual_seed(1)
    state, tokens = torch.randn(4, 16), torch.randn(3, 4, 8)
    parents = torch.tensor([[0, 1, 2, 2], [2, 0, 1, 3], [1, 0, 3, 2]])
    return torch.stack([model(state, p, t) for p, t in zip(parents, tokens)])


torch.manual_seed(0)
model = Decoder()
expected = search(model)
actual = search(torch.compile(model))
torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
