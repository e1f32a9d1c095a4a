"""A call's time counts only if its threads had cores to themselves."""

from types import SimpleNamespace

import pytest
import torch

from torchblame.target import timing


@pytest.mark.parametrize(("free", "was_busy"), [([4, 4], False), ([3, 4], True), ([4, 3], True)])
def test_a_busy_machine_is_noticed(monkeypatch, free, was_busy):
    events, cores = [], iter(free)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    monkeypatch.setattr(timing, "free_cores", lambda: next(cores))
    monkeypatch.setattr(timing, "read_spec", lambda: SimpleNamespace(events=None))
    monkeypatch.setattr(timing, "appender", lambda _: events.append)
    list(timing.rounds())
    assert [event.was_busy for event in events] == [was_busy]
