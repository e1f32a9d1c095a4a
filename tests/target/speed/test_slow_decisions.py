"""A planted op that takes long by the tests' clock is traced to the decision that brought it in."""

import pytest
import torch
from planting import line_of
from torch._inductor import async_compile, config, decomposition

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


@pytest.mark.parametrize("calls", [20, 9])
def test_a_slow_decomposition_is_proved_by_switching_it_off(observe, clock, monkeypatch, calls):
    CLOCKS.append(clock)
    op, x = torch.ops.aten.linalg_matrix_exp.default, torch.zeros(4, 4)
    monkeypatch.setitem(decomposition.select_decomp_table(), op, lambda y: dawdle(y.new_ones(4).diag() + y))

    def job():
        function = torch.compile(scores, options={"fx_graph_cache": False})
        for _ in range(calls):
            assert torch.equal(function(x), torch.eye(4))

    account = observe(job)
    (cost,) = (lead.cost for lead in leads_in(account) if lead.cost.switch)
    assert (cost.kind, cost.ops, cost.source[0].line) == ("decomposition", (str(op),), line_of(scores, "matrix_exp"))
    assert cost.seconds == pytest.approx(calls * 0.05, rel=0.01)
    assert cost.is_cured


def mirrored(x):
    y = x @ x
    return y.flip(1)


def test_a_loop_that_was_left_scalar_is_tried_with_simd_code(observe, clock, monkeypatch):
    build = async_compile.AsyncCompile.cpp_pybinding

    def charged(self, types, source):
        kernel, seconds = build(self, types, source), 0.001 if "at::vec" in source else 0.05

        def run(*args):
            clock.now += seconds
            return kernel(*args)

        return run

    monkeypatch.setattr(async_compile.AsyncCompile, "cpp_pybinding", charged)

    @config.patch(compile_threads=1)
    def job():
        function = torch.compile(mirrored, options={"fx_graph_cache": False})
        for _ in range(20):
            function(torch.zeros(64, 64))

    (cost,) = (lead.cost for lead in leads_in(observe(job)) if lead.cost.switch)
    assert (cost.kind, cost.ops, cost.source[0].line) == (
        "setting",
        ("aten.flip.default",),
        line_of(mirrored, "flip"),
    )
    assert cost.switch.statements == ("torch._inductor.config.cpp.enable_tiling_heuristics = False",)
