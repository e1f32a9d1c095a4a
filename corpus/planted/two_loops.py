"""The vector code of one op is wrong, and two unlike loops hold that op."""

import torch
from torch._inductor.codegen.cpp import CppVecOverrides

CppVecOverrides.atan = staticmethod(CppVecOverrides.tanh)


def bearings(x, y):
    heading = torch.atan(x * 2).sum(1)
    spread = torch.atan(y + 1).exp()
    return heading, spread


torch.manual_seed(0)
x, y = torch.randn(8, 64), torch.randn(3, 128)
torch.testing.assert_close(torch.compile(bearings)(x, y), bearings(x, y), rtol=1e-4, atol=1e-4)
