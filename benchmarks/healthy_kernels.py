"""Looks for false alarms where Inductor's rounding differs most from eager's.

Each program is healthy, and is chosen to be hard to judge: long sums, cancellation, saturation, mixed scales, close
calls and chains of them. It is compiled with Inductor in each dtype, and called forward and backward on fresh inputs.
The exit status is 1 if any difference is called a fault or left undecided.
"""

import argparse
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, rand, randn

from torchblame.model.checks.comparison import Checking
from torchblame.target.compare import EagerChecker

Program = Callable[..., Any]
PROGRAMS: dict[str, tuple[Program, Callable[[], list[Tensor]]]] = {}


def given(inputs: Callable[[], list[Tensor]]) -> Callable[[Program], Program]:
    def register(program: Program) -> Program:
        PROGRAMS[program.__name__] = program, inputs
        return program

    return register


def quantised(x: Tensor, levels: int) -> Tensor:
    step = x.abs().amax(-1, keepdim=True) / levels
    return x + ((x / step).round() * step - x).detach()


@given(lambda: [rand(300_000), torch.full((3000, 20), 0.1), randn(20_000, 3)])
def long_sums(x: Tensor, same: Tensor, tall: Tensor) -> Any:
    return x.mean(), x.square().mean().sqrt(), same.mean(0), (same * 3).mean(), tall.sum(0), (tall - tall.mean(0)).sum()


@given(lambda: [randn(1000, 24), randn(24), randn(24)])
def constant_gradients(x: Tensor, gain: Tensor, bias: Tensor) -> Any:
    return (x * gain + bias).mean(), F.relu(x + bias).mean()


@given(lambda: [randn(4, 30_000) + 18 * F.one_hot(torch.arange(4), 30_000), torch.arange(4)])
def peaked_softmax(logits: Tensor, labels: Tensor) -> Any:
    return logits.softmax(-1), logits.logsumexp(-1), F.cross_entropy(logits, labels, label_smoothing=0.1)


@given(lambda: [8 * randn(4096)])
def tails(x: Tensor) -> Any:
    smooth = F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.mish(x), F.softplus(x), F.logsigmoid(x), F.elu(x)
    return *smooth, x.tanh(), x.erf(), x.erfc(), 1 - x.sigmoid(), F.hardswish(x), torch.special.ndtr(x)


@given(lambda: [1e-2 * randn(64, 33)])
def near_zero(x: Tensor) -> Any:
    return (
        x.erf(),
        x.tanh(),
        x.expm1(),
        x.log1p(),
        x.sinh(),
        x.asinh(),
        x.atanh(),
        1 - (x / 100).cos(),
        F.elu(x),
        F.gelu(x),
    )


@given(lambda: [300 + randn(16, 2048), randn(2048), randn(2048)])
def far_from_centre(x: Tensor, gain: Tensor, bias: Tensor) -> Any:
    return F.layer_norm(x, (2048,), gain, bias), x.var(-1), x.std(0), x.var(), F.rms_norm(x, (2048,), gain)


@given(lambda: [randn(16, 8, 24, 24) + 3, randn(8, 8, 3, 3) / 8, randn(8), randn(8)])
def norms_of_images(x: Tensor, weight: Tensor, bias: Tensor, gain: Tensor) -> Any:
    h = F.relu(F.batch_norm(F.conv2d(x, weight, bias, padding=1), None, None, gain, bias, training=True))
    h = F.group_norm(F.max_pool2d(h, 2), 2, gain, bias)
    return F.instance_norm(h), F.adaptive_avg_pool2d(h, 1)


@given(lambda: [randn(2, 3, 37, 29), 2 * rand(2, 11, 13, 2) - 1])
def resampling(x: Tensor, grid: Tensor) -> Any:
    resized = (F.interpolate(x, (50, 41), mode=mode) for mode in ("bilinear", "bicubic"))
    return *resized, F.grid_sample(x, grid, align_corners=False), F.avg_pool2d(x, 3, 2, 1)


@given(lambda: [randn(2, 4, 64, 16) for _ in range(3)])
def masked_attention(q: Tensor, k: Tensor, v: Tensor) -> Any:
    mask = torch.full((64, 64), -3e4, dtype=q.dtype).triu(1)
    scores = q @ k.mT / 4 + mask
    return scores, scores.softmax(-1) @ v, scores.argmax(-1), F.scaled_dot_product_attention(q, k, v, is_causal=True)


@given(lambda: [randn(4000, 32)])
def rotary(x: Tensor) -> Any:
    angles = torch.arange(4000.0)[:, None] * 10_000 ** (-torch.arange(0, 32.0) / 32)
    return x * angles.cos().to(x.dtype) + x.roll(16, -1) * angles.sin().to(x.dtype), torch.linspace(-1, 1, 777) * x[
        0, 0
    ]


@given(lambda: [randn(512, 64), *(randn(64, 64) / 6 for _ in range(3))])
def rectified(x: Tensor, *weights: Tensor) -> Any:
    for weight in weights:
        x = F.relu(F.layer_norm(x @ weight, (64,)))
    return x, (x * 0.7 - 2).clamp(0, 0.5), F.leaky_relu(x - 0.3).abs().max(-1).values


@given(lambda: [3 * randn(1024, 256) + 1])
def codes(x: Tensor) -> Any:
    h = F.layer_norm(x, (256,))
    small = (h / (h.abs().amax(-1, keepdim=True) / 127)).round().clamp(-127, 127).to(torch.int8)
    return small, (h * 7).floor(), h > 0.3, small.sum(-1), (h * 5).long() % 3, torch.frac(h * 3)


@given(lambda: [randn(512, 128), *(randn(128, 128) / 11 for _ in range(3))])
def quantised_layers(x: Tensor, *weights: Tensor) -> Any:
    for weight in weights:
        x = quantised(F.silu(F.layer_norm(x @ quantised(weight, 127), (128,))), 127)
    return x, x.argmax(-1)


@given(lambda: [randn(2048, 32), randn(32, 16) / 6, randn(16, 32)])
def routing(x: Tensor, router: Tensor, experts: Tensor) -> Any:
    gates, chosen = (F.layer_norm(x, (32,)) @ router).softmax(-1).topk(2)
    load = torch.zeros(16, dtype=torch.long).index_add(0, chosen.flatten(), torch.ones_like(chosen).flatten())
    return (gates[..., None] * experts[chosen]).sum(1), chosen, load, (x[:, 0].tanh() * 0.3 + x[:, 1]).argsort()


@given(lambda: [randn(256, 64) / 20, randn(256, 64) / 100, randn(256, 64) / 100, rand(256, 64) / 1e4, randn(256, 64)])
def optimiser(weight: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, average: Tensor) -> Any:
    with torch.no_grad():
        gradient = gradient * (1 / (gradient.norm() + 1e-6)).clamp(max=1)
        mean.lerp_(gradient, 0.1)
        square.mul_(0.999).addcmul_(gradient, gradient, value=0.001)
        weight.mul_(1 - 1e-6).addcdiv_(mean, square.sqrt() + 1e-4, value=-1e-5)
        average.lerp_(weight, 1e-4)
    return weight.detach().sum()


@given(lambda: [randn(128, 48), randn(128, 48), rand(128, 48)])
def losses(x: Tensor, y: Tensor, p: Tensor) -> Any:
    pairs = F.cosine_similarity(x, x + y / 100), F.pairwise_distance(x, y), torch.cdist(x.float(), y.float())
    divergence = F.kl_div(x.log_softmax(-1), (x + y / 100).softmax(-1), reduction="batchmean")
    return *pairs, divergence, F.binary_cross_entropy_with_logits(9 * x, p), F.huber_loss(x, y), F.mse_loss(x, y)


@given(lambda: [1e4 * rand(256), 1e-3 * randn(256), randn(256), torch.randint(40, (256,))])
def mixed_scales(large: Tensor, small: Tensor, x: Tensor, index: Tensor) -> Any:
    table = torch.stack([large * 1.1 - large.roll(1), small / 3, x.exp() * small, x**3, (large + 1) ** -0.3], -1)
    totals = table.new_zeros(40, 5).index_add(0, index, table)
    return (
        table,
        table.flatten().cumsum(0),
        totals,
        totals[index] - table,
        (1 + small).prod(),
        torch.cat([large / 7, x / 7]),
    )


def check(name: str, dtype: torch.dtype, calls: int) -> bool:
    program, inputs = PROGRAMS[name]
    torch.compiler.reset()
    checker = EagerChecker(Checking(strict=True), lambda _: None)
    compiled = torch.compile(program, backend=checker.backend(torch._dynamo.lookup_backend("inductor"), name))
    for _ in range(calls):
        results = compiled(*(x.to(dtype).requires_grad_() if x.is_floating_point() else x for x in inputs()))
        if tracked := [y for y in (results if isinstance(results, tuple) else [results]) if y.requires_grad]:
            torch.autograd.backward(tracked, [torch.randn_like(y) for y in tracked])
    tally = checker.tally
    alarm = tally.fault or tally.first_undecided or (tally if tally.obstacles else None)
    print(f"{name:<20}{dtype!s:<16}{alarm or 'healthy'}", flush=True)
    return alarm is None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", default=list(PROGRAMS))
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16", "float16", "float64"])
    parser.add_argument("--calls", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    healthy = [check(name, getattr(torch, d), options.calls) for d in options.dtypes for name in options.programs]
    print(f"{sum(healthy)} of {len(healthy)} healthy")
    return int(not all(healthy))


if __name__ == "__main__":
    sys.exit(main())
