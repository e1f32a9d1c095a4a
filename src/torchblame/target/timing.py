"""Lets the scripts that torchblame generates report their values and their speed."""

import math
import time
from collections.abc import Iterator
from typing import Any

import torch
from msgspec import structs

from torchblame.model.programs.program import Sample
from torchblame.model.protocol.events import Sampled, Timed
from torchblame.model.protocol.spec import read_spec
from torchblame.target.agent.reporting import appender
from torchblame.target.capture.samples import sample_of
from torchblame.target.speed.crowding import free_cores

_MOST_BYTES = 2 << 30
_WARM_UP, _LEAST_ROUNDS, _SECONDS = 3, 5, 0.5


class Sampler:
    def __init__(self, *, limited: bool) -> None:
        self._most_bytes = _MOST_BYTES if limited else math.inf
        self._samples: dict[str, Sample] = {}
        self._stored: dict[str, Any] = {}
        self._bytes = 0

    def take(self, name: str, value: Any, *, keep: bool = True) -> None:
        """Records a sample of the value. Without `keep` its tensors are not stored, because they already are."""
        stored: dict[str, Any] = {}
        if (sample := sample_of(name, value, stored)) is None:
            return
        size = sum(tensor.nbytes for tensor in stored.values()) if keep else 0
        if self._bytes + size <= self._most_bytes:
            self._bytes += size
            self._stored |= {key: tensor.clone() for key, tensor in stored.items() if keep}
            self._samples[name] = sample if keep else structs.replace(sample, inputs=())

    def save(self, path: str) -> None:
        torch.save(self._stored, path)
        appender(read_spec().events)(Sampled(self._samples))


def rounds() -> Iterator[None]:
    """Times the body of the loop that goes over it."""
    seconds: list[float] = []
    was_busy = _is_busy()
    while len(timed := seconds[_WARM_UP:]) < _LEAST_ROUNDS or (sum(timed) < _SECONDS and len(timed) < 2000):
        started = time.perf_counter()
        yield
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        seconds.append(time.perf_counter() - started)
    appender(read_spec().events)(Timed(min(timed), was_busy or _is_busy()))  # Other load only ever adds time.


def _is_busy() -> bool:
    """Whether parallel loops on the CPU lack a core, so that even the best round may take many times as long."""
    return not torch.accelerator.is_available() and free_cores() < torch.get_num_threads()
