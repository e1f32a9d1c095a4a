"""Which calls are compared, how closely, and against what."""

import random

import msgspec
import pytest
import torch
from torch import nn

from torchblame.model.checks.comparison import Checking, NotCompared, Tally

pytestmark = pytest.mark.hooks


def squash(x):
    return torch.tanh(x)


@pytest.mark.parametrize(
    ("options", "calls"), [({}, [1, 2, 3, 4, 5]), ({"first": 2}, [1, 2]), ({"every": 2}, [1, 3, 5])]
)
def test_selecting_calls(options, calls):
    assert [call for call in range(1, 6) if Checking(**options).selects(call)] == calls


@pytest.mark.parametrize("options", [{"every": 0}, {"first": 0}, {"rtol": -1}, {"atol": float("nan")}])
def test_senseless_options_are_refused(options):
    with pytest.raises(ValueError, match="must be"):
        Checking(**options)


def test_calls_are_counted_by_function_across_recompiles(bench_with):
    bench = bench_with(first=2)
    compiled, other = bench.compile(squash), bench.compile(lambda x: x.sin())
    for size in (2, 3, 4):
        compiled(torch.randn(size))
    other(torch.randn(2))
    assert (bench.tally.compared, bench.tally.skipped) == (3, ((NotCompared.NOT_SELECTED, 1),))


@pytest.mark.parametrize(
    ("options", "error", "faulty"),
    [
        ({}, 1e-2, True),
        ({"rtol": 0.1}, 1e-2, False),
        ({"atol": 0.1}, 1e-2, False),
        ({}, 5e-5, True),
        ({}, 2e-7, False),
        ({"rtol": 1e-4}, 5e-5, False),
        ({"rtol": 1e-6}, 5e-5, True),
    ],
)
def test_tolerances(bench_with, options, error, faulty):
    bench = bench_with(**options)
    bench.compile(squash, {torch.tanh: lambda x: x.tanh() * (1 + error)})(torch.randn(64))
    assert bool(bench.faults) is faulty


def test_a_tally_survives_json(bench_with):
    bench = bench_with(every=2)
    compiled = bench.compile(squash, {torch.tanh: torch.sin})
    compiled(torch.randn(4)), compiled(torch.randn(4))
    assert {msgspec.json.decode(msgspec.json.encode(bench.tally), type=Tally)} == {bench.tally}


def test_a_whole_module_is_compared_on_copies(bench_with):
    bench, model = bench_with(whole_callable=True), nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    checked = bench.checker.callable(model, torch.compile(model, backend="eager"), "model")
    checked(torch.randn(8, 4)).square().sum().backward()
    bench.assert_clean(backward=1)
    assert model[1].num_batches_tracked == 1


def test_a_whole_callable_shows_what_no_graph_does(bench_with):

    @torch.compiler.assume_constant_result
    def factor():
        return state["factor"]

    def scale(x):
        return {"scaled": x * factor()}

    bench, state = bench_with(whole_callable=True), {}
    checked = bench.checker.callable(scale, bench.compile(scale), "scale")
    for state["factor"] in (2, 2, 3):
        checked(x=torch.randn(4))
    assert (bench.fault.call, str(bench.fault.value)) == (3, "output 0")


def test_a_whole_callable_keeps_pythons_random_stream_and_its_arguments(bench_with):
    def draw(x, log):
        log.append(random.random())
        return x + log[-1]

    bench, log = bench_with(whole_callable=True), []
    random.seed(0)
    bench.checker.callable(draw, draw, "draw")(torch.ones(2), log)
    expected = random.Random(0)
    assert [*log, random.random()] == [expected.random(), expected.random()]
    bench.assert_clean()
