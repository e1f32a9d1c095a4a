"""A correct training step through scan, map, while_loop and a reused region, and then attention in bfloat16."""
import torch
from torch._higher_order_ops import scan
from torch._higher_order_ops.map import map as map_rows
from torch.nn.attention.flex_attention import flex_attention


@torch.compiler.nested_compile_region
def block(x, weight):
    return x + torch.sigmoid(x @ weight)


def step(x, weight):
    x = block(block(x, weight), weight)
    _, x = scan(lambda state, row: (torch.tanh(state + row).clone(), state * row), torch.ones(4), x)
    x = map_rows(lambda row: row.softmax(0) @ weight, x)
    _, x = torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x.sin() * 1.5), (torch.tensor(0), x))
    return x.square().mean()


def root(x):
    def improve(guess):
        return ((guess + x / guess) / 2,)

    return torch.while_loop(lambda guess: (guess * guess - x).abs().max() > 0.1, improve, (x + 1,))[0]


def attend(query, key, value):
    return flex_attention(query, key, value, score_mod=lambda score, b, h, row, column: score + (row - column) / 8)


torch.manual_seed(0)
torch.compile(step, fullgraph=True)(torch.randn(5, 4), torch.randn(4, 4, requires_grad=True)).backward()
torch.compile(root, fullgraph=True)((torch.rand(8) + 0.5).bfloat16())
torch.compile(attend)(*torch.randn(3, 1, 2, 16, 16).bfloat16())
