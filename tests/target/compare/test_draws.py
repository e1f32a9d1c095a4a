"""Faults in the compiler's own random numbers are found, and other streams of the right numbers are not faults."""

import math
from functools import cache

import pytest
import torch
import torch.nn.functional as F

from torchblame.model.checks.comparison import Check, DifferenceKind, NotCompared
from torchblame.target.compare.draws import distribution

pytestmark = pytest.mark.hooks


def check(bench, program, own, *calls, twin=None):
    """Compares `own`, as the compiled code, with `program`. Its twin is the program itself, unless another is given."""
    graph = torch.fx.Graph()
    graph.output(graph.call_function(program, (graph.placeholder("x"),)))

    def backend(gm, example_inputs):
        return (twin or program) if torch._inductor.config.fallback_random else own

    compiled = bench.checker.backend(backend, "model")(torch.fx.GraphModule({}, graph), [calls[0]])
    return [compiled(x) for x in calls]


def another_stream(program):
    return lambda x: (torch.rand(1), program(x))[1]


def repeated(draw):
    """Returns a function that draws the same each time that it is called in one call of the program."""
    seed = int(torch.randint(1 << 30, ()))

    def again(*args):
        torch.default_generator.manual_seed(seed)
        return draw(*args)

    return again


def stuck(program):
    def run(x):
        with torch.random.fork_rng(devices=[]):
            return program(x)

    return run


def walk(x, noise=torch.randn_like):
    x.add_(1e-4 * noise(x))
    return ()


def views(x, dropout=F.dropout):
    return F.normalize(dropout(x, 0.3)), F.normalize(dropout(x, 0.3))


def crossed(x, noise=torch.randn_like):
    return x + noise(x), (x * noise(x)).t().contiguous()


def joined(x, noise=torch.randn_like):
    return (torch.cat([x + noise(x), x * noise(x)]),)


def summed(x, noise=torch.randn_like):
    return ((x + noise(x) + noise(x)).mean(1),)


def dropped(x, dropout=F.dropout):
    return (dropout(x, 0.1).tanh(),)


def steps(x, low=0, high=1000):
    return (torch.randint(low, high, x.shape),)


def columns(x, small=1e-3):
    return (x + torch.randn_like(x) * torch.tensor([1.0, small]).repeat(x.shape[1] // 2),)


def kept(x, share=0.5):
    return (x[torch.rand_like(x) < share],)


def flips(x, share=0.5):
    return (torch.rand(len(x)) < share,)


def phases(x, turn=6.28):
    return (torch.polar(x.abs(), turn * torch.rand_like(x)),)


def estimate(x, noise=torch.randn_like):
    return ((noise(x) * noise(x)).mean(),)


FAULTS = {
    "uniform for normal, small beside the state": (walk, lambda x: walk(x, torch.rand_like)),
    "uniform with the right variance": (walk, lambda x: walk(x, lambda x: (torch.rand_like(x) - 0.5) * 12**0.5)),
    "a tenth too large": (walk, lambda x: walk(x, lambda x: 1.1 * torch.randn_like(x))),
    "one draw for all rows": (walk, lambda x: walk(x, lambda x: torch.randn_like(x[:1]))),
    "one draw for two halves": (walk, lambda x: walk(x, lambda x: torch.randn_like(x[: len(x) // 2]).repeat(2, 1))),
    "the generator stays": (walk, stuck(walk)),
    "two outputs alike": (views, lambda x: views(x, repeated(F.dropout))),
    "two outputs alike in another order": (crossed, lambda x: crossed(x, repeated(torch.randn_like))),
    "two draws alike side by side": (joined, lambda x: joined(x, repeated(torch.randn_like))),
    "two draws alike in a sum": (summed, lambda x: summed(x, repeated(torch.randn_like))),
    "two draws alike in a scalar": (estimate, lambda x: estimate(x, repeated(torch.randn_like))),
    "another p": (dropped, lambda x: dropped(x, lambda x, p: F.dropout(x, 0.13))),
    "one mask for all rows": (dropped, lambda x: dropped(x, lambda x, p: x * F.dropout(torch.ones_like(x[:1]), p))),
    "the top is included": (steps, lambda x: steps(x, high=1001)),
    "the bottom is left out": (steps, lambda x: steps(x, low=1)),
    "small noise beside large": (columns, lambda x: columns(x, 2e-3)),
    "a shape that is random": (kept, lambda x: kept(x, 0.6)),
    "booleans": (flips, lambda x: flips(x, 0.6)),
    "complex": (phases, lambda x: phases(x, 3.14)),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_in_the_draws(bench, name):
    check(bench, *FAULTS[name], torch.randn(64, 32))
    assert bench.fault.aspect is DifferenceKind.DISTRIBUTION


@pytest.mark.parametrize("program", dict(FAULTS.values()))
def test_another_stream_is_no_fault(bench, program):
    check(bench, program, another_stream(program), torch.randn(64, 32))
    bench.assert_clean()


@pytest.mark.parametrize("name", ["two outputs alike", "one mask for all rows", "a tenth too large"])
def test_a_fault_in_a_call_too_dear_to_make_often(bench, name):
    check(bench, *FAULTS[name], torch.randn(1024, 400))
    assert bench.fault.aspect is DifferenceKind.DISTRIBUTION


@pytest.mark.parametrize("name", ["two outputs alike", "one mask for all rows"])
def test_a_fault_in_bfloat16(bench, name):
    check(bench, *FAULTS[name], torch.randn(64, 32).bfloat16())
    assert bench.fault.aspect is DifferenceKind.DISTRIBUTION


def test_the_message_names_both_results(bench):
    check(bench, *FAULTS["two outputs alike"], torch.randn(64, 32))
    assert str(bench.fault.value) == "output 0"
    assert "output 1 is 1 compiled" in bench.fault.detail


def test_a_generator_that_stays_is_found_where_the_numbers_are_eagers(bench):
    with torch._inductor.config.patch(fallback_random=True):
        check(bench, dropped, None, torch.randn(64, 32), twin=stuck(dropped))
    assert bench.fault.aspect is DifferenceKind.DISTRIBUTION


def test_a_warm_up_on_zeros_does_not_use_up_the_check(bench):
    check(bench, *FAULTS["another p"], torch.zeros(64, 32), torch.randn(64, 32))
    assert bench.fault.call == 2


def test_the_check_is_made_once_and_leaves_the_stream_alone(bench):
    runs, x = [], torch.randn(8, 8)
    own = another_stream(dropped)
    torch.manual_seed(1)
    results = check(bench, dropped, lambda x: (runs.append(1), own(x))[1], *[x] * 400)
    assert 0 < len(runs) - 400 < 2000
    torch.manual_seed(1)
    assert all(torch.equal(result[0], own(x)[0]) for result in results)


def rare(x):
    return ((torch.rand_like(x) < 0.001).to(x.dtype),)


def test_drawing_with_more_bits_than_eager_is_no_fault(bench):
    check(bench, rare, lambda x: (rare(x.float())[0].bfloat16(),), torch.ones(64, 64).bfloat16())
    bench.assert_clean()


def centred(x, total=torch.sum):
    y = F.dropout(x, 0.5)
    return y, total(y - y.mean(1, keepdim=True), 1)


def test_a_result_that_varies_only_by_rounding_is_no_fault(bench):
    def in_order(y, dim):
        return sum(y.sort(dim).values.unbind(dim))

    check(bench, centred, lambda x: centred(x, in_order), torch.randn(64, 32))
    bench.assert_clean()


def test_an_error_in_the_check_is_recorded(bench):
    runs = []

    def own(x):
        if runs:
            raise MemoryError
        runs.append(1)
        return dropped(x)

    check(bench, dropped, own, torch.randn(8, 8))
    assert [(each.check, each.reason) for each in bench.tally.omissions] == [(Check.DRAWS, NotCompared.FAILED)]


def test_the_chance_of_a_false_alarm_is_as_stated():
    @cache
    def orders(mine, theirs, losses):
        """Counts the orders of so many values from each side that have at most so many losses."""
        if losses < 0 or not (mine and theirs):
            return int(losses >= 0)
        return orders(mine - 1, theirs, losses) + orders(mine, theirs - 1, losses - mine)

    trials = distribution.TRIALS
    chance = orders(trials, trials, distribution.MOST_LOSSES) / math.comb(2 * trials, trials)
    assert 1e-9 < distribution.MOST_SUSPECTS * chance < 3e-9


@pytest.mark.parametrize(
    ("bend", "gaps"), [(lambda x: (3000 * x).sin(), []), (lambda x: x + 1e9 - 1e9, [NotCompared.NO_SLOPE])]
)
def test_finite_differences_take_a_smaller_step_and_say_when_none_will_do(bench, bend, gaps):
    def program(x):
        return (F.dropout(bend(x), 0.5),)

    ((result,),) = check(bench, program, another_stream(program), torch.randn(256, requires_grad=True))
    result.sum().backward()
    assert (bench.faults, bench.tally.backward_compared) == ([], 1)
    assert [each.reason for each in bench.tally.omissions] == gaps
