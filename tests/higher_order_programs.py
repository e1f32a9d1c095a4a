"""One small program for each higher-order op. Each has a tanh in its body, and another outside it."""

import torch
import torch.utils.checkpoint
from torch._higher_order_ops import scan
from torch._higher_order_ops.map import map as map_rows
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

CAUSAL = create_block_mask(lambda b, h, m, n: m >= n, None, None, 4, 4, device="cpu")


def layer(x, w):
    mixed = x @ w
    return torch.tanh(mixed)


def scanned(x, w):
    last, states = scan(lambda state, row: (layer(state + row, w).clone(), state * 2), torch.ones(4, 4), x)
    return states.tanh() + last


def looped(x, w):
    return torch.while_loop(lambda i, s: i < 3, lambda i, s: (i + 1, layer(s, w)), (torch.tensor(0), x))[1].tanh()


def mapped(x, w):
    return map_rows(layer, x, w).tanh()


def branched(x, w):
    return torch.cond(x.abs().sum() > 0, lambda x: layer(x, w), lambda x: x * 2, (x,)).tanh()


@torch.compiler.nested_compile_region
def region(x, w):
    return layer(x, w) + 1


def in_regions(x, w):
    return region(region(x, w), w).tanh()


def checkpointed(x, w):
    return torch.utils.checkpoint.checkpoint(layer, x, w, use_reentrant=False).tanh()


def attended(x, w):
    def capped(score, b, h, m, n):
        return torch.tanh(score + w[m, n])

    query = x.repeat(1, 1, 4)[None]
    return flex_attention(query, query * 2, query + 1, score_mod=capped, block_mask=CAUSAL).tanh()


PROGRAMS = [scanned, looped, mapped, branched, in_regions, checkpointed, attended]


def inputs_for(program):
    """The inputs require grad, except that flex_attention has no backward on a CPU."""
    generator, tracked = torch.Generator().manual_seed(0), program is not attended
    return [torch.randn(*shape, generator=generator).requires_grad_(tracked) for shape in [(3, 4, 4), (4, 4)]]


def results(program, function):
    """Returns the output of `function` on the program's inputs, and their gradients."""
    inputs = inputs_for(program)
    output = function(*inputs)
    if output.requires_grad:
        output.square().sum().backward()
    return [output.detach(), *(each.grad for each in inputs)]
