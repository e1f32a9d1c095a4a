"""The programs that faults are injected into. None checks its own results.

Each is a function of tensors, with the inputs that it is called on. A program names no floating-point dtype, so
converting its inputs is enough to run it in float64. Inputs that require grad get a backward pass.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


class Data:
    """Makes the same inputs every time."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype, self._draws = dtype, torch.Generator().manual_seed(0)

    def normal(self, *shape: int, scale: float | Tensor = 1.0, mean: float = 0.0) -> Tensor:
        return (torch.randn(shape, generator=self._draws) * scale + mean).to(self._dtype)

    def weight(self, *shape: int, scale: float = 0.3, mean: float = 0.0) -> Tensor:
        return self.normal(*shape, scale=scale, mean=mean).requires_grad_()

    def positive(self, *shape: int, scale: float = 1.0) -> Tensor:
        return self.normal(*shape, scale=scale).abs() + scale / 4

    def steps(self, *shape: int) -> Tensor:
        """Returns multiples of a half, among which there are exact ties and zeros."""
        return (self.normal(*shape, scale=3.0).round() / 2).to(self._dtype)

    def integers(self, below: int, *shape: int) -> Tensor:
        return torch.randint(below, shape, generator=self._draws)

    def master(self, *shape: int, scale: float = 1.0) -> Tensor:
        """Returns float32 state, whatever the program's dtype."""
        return torch.randn(shape, generator=self._draws) * scale


@dataclass(frozen=True)
class Program:
    function: Callable[..., Any]
    inputs: Callable[[Data], tuple[Tensor, ...]]


PROGRAMS: dict[str, Program] = {}


def program(inputs: Callable[[Data], tuple[Tensor, ...]]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        PROGRAMS[function.__name__] = Program(function, inputs)
        return function

    return register


def run(name: str, dtype: str, *, backend: Any = None, in_float64: bool = False) -> dict[str, Tensor]:
    """Calls a program once, compiled if there is a backend. Returns its outputs, gradients and inputs afterwards."""
    function, inputs = PROGRAMS[name].function, PROGRAMS[name].inputs(Data(DTYPES[dtype]))
    if in_float64:
        inputs = tuple(
            x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in inputs
        )
    torch.manual_seed(0)
    returned = (torch.compile(function, backend=backend) if backend else function)(*inputs)
    outputs = returned if isinstance(returned, tuple) else (returned,)
    if tracked := [output for output in outputs if output.requires_grad]:
        incoming = Data(torch.bfloat16)  # Every dtype holds these exactly.
        torch.autograd.backward(tracked, [incoming.normal(*y.shape, mean=0.25).to(y.dtype) for y in tracked])
    results = {f"output {number}": y.detach() for number, y in enumerate(outputs)}
    results |= {f"input {number}": x.detach() for number, x in enumerate(inputs)}
    return results | {f"gradient {number}": x.grad for number, x in enumerate(inputs) if x.grad is not None}


@program(lambda d: (d.normal(12, 20), d.weight(24, 20), d.weight(24), d.weight(10, 24)))
def mlp(x: Tensor, up: Tensor, bias: Tensor, down: Tensor) -> Tensor:
    return F.linear(F.gelu(F.linear(x, up, bias)), down).tanh()


@program(lambda d: (d.normal(10, 18), d.weight(36, 18), d.weight(18, mean=1.0)))
def gated_unit(x: Tensor, weight: Tensor, gain: Tensor) -> Tensor:
    gate, value = F.linear(F.rms_norm(x, (18,), gain, 1e-5), weight).chunk(2, -1)
    return x + F.silu(gate) * value


@program(lambda d: (d.weight(2, 9, 8, scale=1.0), d.weight(2, 9, 8, scale=1.0), d.normal(2, 9, 8)))
def causal_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    position = torch.arange(9)
    scores = (query @ key.mT * 0.35).masked_fill(position[:, None] < position, float("-inf"))
    return scores.softmax(-1) @ value


@program(lambda d: (d.normal(6, 20, scale=2.0), d.integers(12, 6) + 6, d.normal(20, scale=0.1)))
def padded_scores(scores: Tensor, lengths: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    is_padding = torch.arange(20) >= lengths[:, None]
    masked = 5.0 * torch.tanh(scores / 5.0) + bias + is_padding.to(scores.dtype) * -1e4
    return masked, masked.logsumexp(-1)


@program(lambda d: (d.normal(4, 3, 6, 6), d.weight(5, 3, 3, 3), d.weight(5, mean=1.0), d.normal(5), d.positive(5)))
def conv_batch_norm(x: Tensor, kernel: Tensor, gain: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    return F.batch_norm(F.conv2d(x, kernel), mean, variance, gain, training=True, momentum=0.01).relu()


@program(lambda d: (d.weight(2, 3, 8, 8, scale=2.0),))
def pooling(x: Tensor) -> Tensor:
    return F.avg_pool2d(F.hardswish(x), 2) - F.max_pool2d(x, 2)


@program(lambda d: (d.weight(9, 20, scale=0.02), d.weight(20, mean=1.0), d.weight(20)))
def layer_norm(x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, (20,), gain, bias)


@program(lambda d: (d.normal(3, 6, 10, mean=1.0), d.normal(6, mean=1.0), d.normal(6)))
def group_norm(x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
    return F.elu(F.group_norm(x, 2, gain, bias), 0.7)


@program(lambda d: (d.weight(14, 11, scale=2.0), d.integers(11, 14)))
def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels, ignore_index=3, label_smoothing=0.1)


@program(lambda d: (d.weight(12, 5, scale=1.5), d.normal(12, 5)))
def detection_losses(predicted: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    present = (target > 0).to(target.dtype)
    return F.huber_loss(predicted, target, delta=0.8), F.binary_cross_entropy_with_logits(predicted, present)


@program(lambda d: (d.weight(8, 18), d.normal(8, 18)))
def contrastive(left: Tensor, right: Tensor) -> Tensor:
    similarity = F.normalize(left, dim=-1) @ right.T / 0.7
    return -similarity.log_softmax(-1).diagonal()


@program(lambda d: (d.integers(13, 5, 7), d.weight(13, 18, scale=1.0)))
def embedding_pool(tokens: Tensor, table: Tensor) -> Tensor:
    count = (tokens != 0).sum(1, keepdim=True).clamp(min=1)
    return F.embedding(tokens, table, padding_idx=0).sum(1) / count


@program(lambda d: (d.normal(7, 19), d.normal(7, 19, scale=0.1), d.normal(7, 19, scale=0.05), d.positive(7, 19) / 100))
def adam_step(weight: Tensor, gradient: Tensor, first: Tensor, second: Tensor) -> Tensor:
    first.lerp_(gradient, 0.1)
    second.mul_(0.999).addcmul_(gradient, gradient, value=0.001)
    weight.mul_(1 - 1e-4).addcdiv_(first, second.sqrt() + 1e-8, value=-1e-3)
    return gradient.norm()


@program(lambda d: (d.master(6, 21, scale=4.0), d.master(6, 21, scale=0.1), d.normal(6, 21)))
def clipped_momentum(weight: Tensor, velocity: Tensor, gradient: Tensor) -> Tensor:
    wide = gradient.to(weight.dtype)
    velocity.mul_(0.9).add_(wide * (2.0 / (wide.norm() + 1e-6)).clamp(max=1.0))
    weight.sub_(velocity, alpha=1e-2)
    return weight.to(gradient.dtype)


@program(lambda d: (d.normal(16, 18, mean=0.5), d.master(18, scale=10.0), d.master(18).abs(), d.integers(99, 1)))
def moving_average(x: Tensor, mean: Tensor, peak: Tensor, count: Tensor) -> Tensor:
    wide = x.to(mean.dtype)
    mean.add_((wide.mean(0) - mean) * 1e-3)
    peak.copy_(torch.maximum(peak * 0.99, wide.abs().amax(0)))
    count.add_(1)
    return x - mean.to(x.dtype)


@program(lambda d: (d.normal(8, 24),))
def int8_codes(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax(-1, keepdim=True) / 127
    return (x / scale).round().clamp(-127, 127).to(torch.int8), scale


@program(lambda d: (d.weight(10, 18, scale=1.0), d.normal(18, 6)))
def fake_quantised(x: Tensor, weight: Tensor) -> Tensor:
    clipped = F.hardtanh(x, -2.0, 1.75)
    return (clipped + (torch.floor(clipped * 4 + 0.5) / 4 - clipped).detach()) @ weight


@program(lambda d: (d.weight(12, 8, scale=1.5),))
def top_k_routing(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    best, experts = logits.topk(2)
    gates = torch.zeros_like(logits).scatter(1, experts, best.softmax(-1))
    return gates, experts, (gates > 0).sum(0)


@program(lambda d: (d.weight(9, 18, scale=1.0), d.integers(9, 22), d.integers(9, 22), d.positive(22, 1)))
def message_passing(nodes: Tensor, senders: Tensor, receivers: Tensor, strength: Tensor) -> Tensor:
    return F.leaky_relu(nodes.index_add(0, receivers, nodes[senders] * strength), 0.2)


@program(lambda d: (d.weight(7, 17, scale=1.0), d.integers(17, 7, 4), d.normal(7, 4)))
def policy_ratio(logits: Tensor, actions: Tensor, advantage: Tensor) -> Tensor:
    ratio = logits.gather(1, actions).mul(0.3).exp()
    return torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean(1)


@program(lambda d: (d.weight(6, 18, scale=1.0), d.positive(6, 18, scale=0.2)))
def transmittance(density: Tensor, step: Tensor) -> Tensor:
    depth = F.softplus(density) * step
    return torch.exp(-depth.cumsum(-1)) * -torch.expm1(-depth)


@program(lambda d: (d.normal(20, 6, scale=torch.logspace(-3, 5, 6)), d.positive(20, 1)))
def mixed_scales(table: Tensor, exposure: Tensor) -> tuple[Tensor, Tensor]:
    rates = table / exposure
    return torch.cat([rates, rates.abs().log1p() * rates.sign()], 1), rates.std(0)


@program(lambda d: (d.steps(14, 19), d.integers(19, 14)))
def ranking_metrics(scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    rank = (scores > scores.gather(1, labels[:, None])).sum(1)
    return scores.argmax(1), rank, (rank < 5).to(scores.dtype).mean()


@program(lambda d: (d.integers(5000, 6, 18), d.steps(6, 18)))
def hashed_buckets(ids: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    buckets = ((ids * 31 + 7) ^ (ids // 16)) % 23
    return buckets, torch.where((buckets <= 11) & (values >= 0), values, values * 0.25)


@program(lambda d: (d.normal(12, 20), d.weight(20, 20)))
def dropout_block(x: Tensor, weight: Tensor) -> Tensor:
    return x + F.dropout(torch.sigmoid(x @ weight), 0.25) * 1.5


@program(lambda d: (d.weight(2, 7, 16, scale=1.0), d.normal(7, 8, scale=2.0)))
def rotary(x: Tensor, angle: Tensor) -> Tensor:
    even, odd = x[..., :8], x[..., 8:]
    return torch.cat([even * angle.cos() - odd * angle.sin(), even * angle.sin() + odd * angle.cos()], -1)


@program(lambda d: (d.normal(5, 30), d.weight(5, 10, scale=1.0), d.weight(10, 30)))
def recurrent_cell(driven: Tensor, hidden: Tensor, weight: Tensor) -> Tensor:
    reset, update, candidate = (driven + hidden @ weight).chunk(3, 1)
    return torch.lerp(torch.tanh(candidate * reset.sigmoid()), hidden, update.sigmoid())


@program(lambda d: (d.normal(10, 18, scale=0.5, mean=300.0), d.normal(10, 18)))
def heat_step(temperature: Tensor, source: Tensor) -> Tensor:
    edged = F.pad(temperature, (1, 1), mode="replicate")
    flow = (edged[:, 2:] - temperature) + (edged[:, :-2] - temperature)
    return temperature + 0.05 * (flow + source)
