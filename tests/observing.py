"""Keeps an account of a job in the tests' own process, by a clock that moves only when it is told to."""

from contextlib import ExitStack

import pytest
import torch

from torchblame.model.decisions.plan import AS_IT_IS
from torchblame.model.speed.account import Observing
from torchblame.target.decisions.hooks import in_force
from torchblame.target.speed import crowding, kernels, reruns, stopwatch
from torchblame.target.speed.observer import Observer


class Clock:
    now = 1.0

    def __call__(self):
        self.now += 1e-6
        return self.now


@pytest.fixture
def clock(monkeypatch):
    made = Clock()
    for module in (kernels, reruns, stopwatch):
        monkeypatch.setattr(module, "perf_counter", made)
    return made


@pytest.fixture
def observe(places, tmp_path, monkeypatch):
    """Runs a job and returns its account. The stack is sampled only by `observe.look()`."""
    monkeypatch.setattr(Observer, "_look_on", lambda *_: None)
    monkeypatch.setattr(crowding, "free_cores", torch.get_num_threads)

    def run(job):
        torch._dynamo.reset()
        observer = Observer(Observing(str(tmp_path)), places)
        run.look = lambda: observer._sampler.look(0.01)
        with ExitStack() as stack:
            stack.enter_context(in_force(AS_IT_IS, places, lambda event: None, observer.adapt))
            observer.start(stack)
            job()
        assert observer.account.notes == []
        return observer.account

    yield run
    torch._dynamo.reset()
