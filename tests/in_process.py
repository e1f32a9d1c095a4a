"""Fixtures that put a plan into force in the tests' own process."""

import pytest
import torch

from torchblame.driver.run.endings import Process
from torchblame.driver.run.processes.supervision import Exit
from torchblame.driver.run.reading import outcome_of
from torchblame.model.decisions.plan import Plan
from torchblame.model.protocol.places import Places
from torchblame.target.decisions.hooks import in_force


@pytest.fixture
def places(private_compile_cache, tmp_path):
    return Places(str(private_compile_cache), str(tmp_path / "graphs"), str(tmp_path / "first"), str(tmp_path / "user"))


@pytest.fixture
def under(places, tmp_path):
    """Calls a function in this process with a plan in force. Returns its result and the outcome."""

    def run(plan: Plan, function):
        events = []
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        torch.manual_seed(0)
        with in_force(plan, places, events.append):
            result = function()
        return result, outcome_of([Process(events)], Exit(0), fresh=False, ours=tmp_path)

    yield run
    torch._dynamo.reset()
