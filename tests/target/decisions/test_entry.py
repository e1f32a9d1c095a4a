"""Functions that went through torch.compile before torchblame came, and those that must go to another process."""

import importlib
import sys

import pytest
import torch
from planting import EVERYTHING

from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import UNCOMPILED
from torchblame.target import ranks
from torchblame.target.frontends import torch_compile
from torchblame.target.hosts import pickling

spawn = importlib.import_module(ranks.SPAWN)


def test_a_function_that_was_compiled_earlier_follows_the_plan(under):
    compiled = torch.compile(lambda x: x + torch.compiler.is_dynamo_compiling(), backend="eager")
    results = [under(plan, lambda: compiled(torch.zeros(())).item())[0] for plan in (EVERYTHING, UNCOMPILED)]
    assert results == [1, 0]


def test_each_call_is_noticed_but_not_that_of_a_disabled_function():
    calls, compiled = [], torch.compile(torch.neg, backend="eager")
    compiled(torch.ones(1))
    with torch_compile.noticing_calls(lambda: calls.append(1)):
        torch.compiler.disable(lambda: None)()
        assert not calls
        compiled(torch.ones(1))
    assert calls


def test_a_stored_call_keeps_its_backend_its_lines_and_its_shared_memory(under, tmp_path):
    def model(x, view):
        return torch.ops.aten.neg.default(x) + view

    x = torch.ones(2, 2)
    pickling.store((torch.compile(model, backend="aot_eager"), x, x[1]), tmp_path / "call")
    compiled, x, view = pickling.restored(str(tmp_path / "call"))
    _, outcome = under(EVERYTHING, lambda: compiled(x, view))
    assert outcome.backends == ("aot_eager",)
    assert outcome.of(Kind.OP)[0].source[0].text == "return torch.ops.aten.neg.default(x) + view"
    assert x.untyped_storage().data_ptr() == view.untyped_storage().data_ptr()


def test_a_spawned_rank_knows_its_number_and_reports_its_exception(monkeypatch, tmp_path):
    monkeypatch.setattr(ranks, "_spawned_as", [])
    monkeypatch.setattr(spawn, "_prctl_pr_set_pdeathsig", lambda number: None)
    raised = []
    with ranks.watching_spawned(raised.append), pytest.raises(SystemExit):
        spawn._wrap(lambda rank: 1 / 0, 3, (), str(tmp_path / "error"))
    assert (ranks.rank_and_size(), [type(error) for error in raised]) == ((3, 0), [ZeroDivisionError])


@pytest.mark.skipif(sys.version_info < (3, 11), reason="older code objects have no qualified name")
def test_a_decorated_method_is_named_after_its_module(under):
    def decorated(method):
        def wrapper(self, x):
            return method(self, x)

        return wrapper

    class Tower(torch.nn.Module):
        forward = decorated(lambda self, x: x.neg())

    _, outcome = under(EVERYTHING, lambda: torch.compile(Tower(), backend="eager")(torch.ones(1)))
    assert [graph.name for graph in outcome.of(Kind.GRAPH)] == ["Tower"]
