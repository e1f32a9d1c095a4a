"""A recurrent filter written with scan. The lowering of erf has been made wrong, and nothing checks the result."""
import torch
from torch._higher_order_ops import scan
from torch._inductor.lowering import lowerings

lowerings[torch.ops.aten.erf.default] = lowerings[torch.ops.aten.tanh.default]


def smooth(levels, gain):
    def step(state, level):
        mixed = state * gain + level
        state = torch.erf(mixed)
        return state, state * 2

    return scan(step, torch.zeros(4), levels - levels.mean())[1].cumsum(0)


torch.manual_seed(0)
print(torch.compile(smooth, fullgraph=True)(torch.randn(6, 4), torch.rand(4)).shape)
