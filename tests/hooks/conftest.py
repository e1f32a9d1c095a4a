import pytest
import torch

from torchblame.compiler.hooks import in_force
from torchblame.model.places import Places
from torchblame.model.plan import Plan
from torchblame.probes.process import Exit
from torchblame.probes.reading import outcome_of


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "hooks":
            item.add_marker(pytest.mark.hooks)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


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
        return result, outcome_of(events, Exit(0), fresh=False, ours=tmp_path)

    yield run
    torch._dynamo.reset()
