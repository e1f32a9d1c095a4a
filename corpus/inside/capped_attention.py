"""Causal attention with capped scores. The lowering of tanh has been made wrong, and nothing checks the result."""
import torch
from torch._inductor.lowering import lowerings
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

lowerings[torch.ops.aten.tanh.default] = lowerings[torch.ops.aten.sigmoid.default]

mask = create_block_mask(lambda b, h, row, column: row >= column, None, None, 16, 16, device="cpu")


def capped(score, b, h, row, column):
    score = score / 2
    score = torch.tanh(score)
    return score * 2


def attend(query, key, value):
    return flex_attention(query, key, value, score_mod=capped, block_mask=mask).mean(1)


torch.manual_seed(0)
print(torch.compile(attend)(*torch.randn(3, 1, 2, 16, 16)).shape)
