"""What a call sent to other ranks and got back, and what it would have got had it sent something else."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

_SAMPLE = 4096
_MUCH_NEARER = 4
_NEAR = 0.03
"""Two inputs this close, relative to their size, may be one value that was rounded in two ways."""


@dataclass(eq=False)
class Exchange:
    kind: Hashable
    """The collective, its group, its other arguments and the shape of its input."""
    sent: Any
    received: Any = None
    """None until the program has waited for it."""

    @cached_property
    def sample(self) -> Any:
        return _sample(self.sent)

    def repeats(self, other: "Exchange") -> bool:
        return (
            self.kind == other.kind
            and _distance(self.sample, other.sample) <= _NEAR
            and _distance(_sample(self.received), _sample(other.received)) <= _NEAR
        )

    def answer(self, sent: Any) -> Any:
        """Returns what was received, shifted by as much as `sent` differs from what was sent."""
        result = torch.empty_like(self.received, dtype=sent.dtype)
        changed = (sent != self.sent) & ~(sent.isnan() & self.sent.isnan())
        if sent.dtype is torch.bool:
            return result.copy_(self.received ^ fold(changed, result.shape))
        dtype = torch.float32 if sent.is_floating_point() and sent.element_size() < 4 else sent.dtype
        before = self.sent.to(dtype)
        # A NaN that the recorded call sent must not come back to a run that sent a number.
        mended = changed & ~before.isfinite()
        change = torch.where(changed, sent.to(dtype) - before.masked_fill(mended, 0), 0)
        received = self.received.to(dtype).masked_fill(fold(mended, result.shape), 0)
        return result.copy_(received + fold(change, result.shape))


def fold(tensor: Any, shape: Any) -> Any:
    """Fits the tensor's elements to another shape: tiled as by a gather, or summed in chunks as by a scatter."""
    flat, size = tensor.reshape(-1), math.prod(shape)
    if not len(flat) or not size:
        return tensor.new_zeros(shape)
    if len(flat) <= size:
        return flat.repeat(-(-size // len(flat)))[:size].view(shape)
    return torch.cat([flat, flat.new_zeros(-len(flat) % size)]).view(-1, size).sum(0).to(tensor.dtype).view(shape)


@dataclass(eq=False)
class Matching:
    """Pairs the collectives of one run of ours, forward and backward, with those that the program's call made."""

    exchanges: list[Exchange]
    used: dict[Exchange, float] = field(default_factory=dict)
    """The exchanges matched so far, each with the distance of the input that it was matched to."""
    ambiguous: bool = False

    @property
    def is_doubtful(self) -> bool:
        """Whether the two runs may have divided the work between the ranks differently, and both be right."""
        unused = (each for each in self.exchanges if each not in self.used and each.received is not None)
        return self.ambiguous or not all(any(map(each.repeats, self.used)) for each in unused)

    def match(self, kind: Hashable, sent: Any) -> Exchange | None:
        """Returns the next unused exchange of this kind, unless another's input is much nearer."""
        sample = _sample(sent)
        known = (each for each in self.exchanges if each.kind == kind and each.received is not None)
        distances = {each: _distance(sample, each.sample) for each in known}
        unused = [each for each in distances if each not in self.used]
        # Checkpointing makes a collective again where compiled code kept its result.
        redone = [each for each in distances if self.used.get(each) == distances[each]]
        if not (candidates := unused + redone):
            return None
        nearest = min(candidates, key=distances.__getitem__)
        limit = _MUCH_NEARER * distances[nearest]
        # Compiled code may also make one again that eager does not, which is then nobody's turn.
        due = (each for each in unused if distances[each] <= _NEAR or not any(map(each.repeats, self.used)))
        following = next(due, candidates[0])
        chosen = following if distances[following] <= limit else nearest
        if distances[chosen] > _NEAR and redone and not any(distances[each] <= _NEAR for each in unused):
            chosen = redone[0]
        rivals = (each for each in unused if each is not chosen and distances[each] <= min(limit, _NEAR))
        self.ambiguous |= not all(map(chosen.repeats, rivals))
        self.used[chosen] = distances[chosen]
        return chosen


def _sample(tensor: Any) -> Any:
    flat = tensor.reshape(-1)
    some = flat[:: len(flat) // _SAMPLE | 1]
    return (some.real if some.is_complex() else some).to("cpu", torch.float64).nan_to_num(0, 0, 0)


def _distance(one: Any, other: Any) -> float:
    scale = max(float(one.norm()), float(other.norm()))
    return float((one - other).norm()) / scale if 0 < scale < math.inf else 0.0
