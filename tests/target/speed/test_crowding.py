"""Timing on a machine that other programs use too. Their load is made up."""

import os

import psutil
import pytest
import torch

from torchblame.target.speed.crowding import on_free_cores


@pytest.fixture
def four_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(("loads", "threads"), [([3, 0, 5, 0, 100], 4), ([100, 0, 100, 0, 0], 2), ([100] * 5, 1)])
def test_kernels_get_as_many_threads_as_the_job_has_free_cores(monkeypatch, four_threads, loads, threads):
    monkeypatch.setattr(psutil, "cpu_percent", lambda *_, **__: loads)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3}, raising=False)
    monkeypatch.setattr("time.process_time", lambda: 0.0)
    with on_free_cores(notes := []):
        assert torch.get_num_threads() == threads
    assert (torch.get_num_threads(), len(notes)) == (4, threads < 4)
