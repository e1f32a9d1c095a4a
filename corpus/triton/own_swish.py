"""Nothing is wrong: training through Triton kernels of the user's, in the forward and the backward."""

import torch
import triton
import triton.language as tl
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    import triton_on_cpu  # noqa: F401


@triton.autotune([triton.Config({"BLOCK": size}) for size in (64, 128)], key=["count"])
@triton.jit
def swish_forward(inputs, outputs, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(inputs + index, mask=index < count)
    tl.store(outputs + index, x / (1 + tl.exp(-x)), mask=index < count)


@triton.jit
def swish_backward(inputs, gradients, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x, gradient = tl.load(inputs + index, mask=index < count), tl.load(gradients + index, mask=index < count)
    gate = 1 / (1 + tl.exp(-x))
    tl.store(gradients + index, gradient * gate * (1 + x * (1 - gate)), mask=index < count)


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y, count = torch.empty_like(x), x.numel()
        swish_forward[lambda meta: (triton.cdiv(count, meta["BLOCK"]),)](x, y, count)
        ctx.save_for_backward(x)
        return y

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        swish_backward[(triton.cdiv(x.numel(), 64),)](x, gradient, x.numel(), BLOCK=64)
        return gradient


torch.manual_seed(0)
inner, outer = nn.Linear(8, 20, device=DEVICE), nn.Linear(20, 1, device=DEVICE)
optimizer = torch.optim.SGD([*inner.parameters(), *outer.parameters()], lr=0.1)
loss_of = torch.compile(lambda x: outer(Swish.apply(inner(x))).square().mean())
for _ in range(3):
    loss_of(torch.randn(10, 8, device=DEVICE)).backward()
    optimizer.step()
    optimizer.zero_grad()
