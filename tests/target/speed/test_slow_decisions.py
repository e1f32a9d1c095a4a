"""A planted op that takes long by the tests' clock is traced to the decision that brought it in."""

import pytest
import torch
from planting import line_of
from torch._inductor import decomposition

from torchblame.driver.investigate.speed.verdicts import leads_in

pytestmark = pytest.mark.hooks
CLOCKS = []


@torch.library.custom_op("torchblame_speed::dawdle", mutates_args=())
def dawdle(x: torch.Tensor) -> torch.Tensor:
    CLOCKS[-1].now += 0.05
    return x.clone()


dawdle.register_fake(torch.empty_like)


def scores(x):
    y = x @ x
    return torch.linalg.matrix_exp(y)


def test_a_slow_decomposition_is_proved_by_switching_it_off(observe, clock, monkeypatch):
    CLOCKS.append(clock)
    op, x = torch.ops.aten.linalg_matrix_exp.default, torch.zeros(4, 4)
    monkeypatch.setitem(decomposition.select_decomp_table(), op, lambda y: dawdle(y.new_ones(4).diag() + y))

    def job():
        function = torch.compile(scores, options={"fx_graph_cache": False})
        for _ in range(20):
            assert torch.equal(function(x), torch.eye(4))

    account = observe(job)
    (cost,) = (lead.cost for lead in leads_in(account) if lead.cost.switch)
    assert (cost.kind, cost.ops, cost.source[0].line) == ("decomposition", (str(op),), line_of(scores, "matrix_exp"))
    assert cost.seconds == pytest.approx(20 * 0.05, rel=0.01)
    assert cost.is_cured
