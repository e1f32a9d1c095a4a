"""A reduction that is split in two steps reads its first part in place of every other."""

import torch
from torch._inductor import ir

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    import triton_on_cpu  # noqa: F401

wrap = ir.Reduction._multilayer_wrap_loader.__func__


def repeat_the_start(cls, loader, ranges, numel, split, block, default, *rest):
    return wrap(cls, lambda index, inner: loader(index, [inner[0] % block]), ranges, numel, split, block, default, *rest)


ir.Reduction._multilayer_wrap_loader = classmethod(repeat_the_start)


def loudness(samples):
    centred = samples - 0.5
    energy = centred.square().sum()
    return energy.log()


samples = torch.linspace(0, 3, 20000, device=DEVICE)
torch.testing.assert_close(torch.compile(loudness)(samples), loudness(samples), rtol=1e-4, atol=1e-5)
