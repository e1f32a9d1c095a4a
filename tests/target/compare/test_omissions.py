"""Each check that was not made is recorded, with its function and its reason."""

import pytest
import torch

from torchblame.model.checks.comparison import Check, NotCompared, Omission

pytestmark = pytest.mark.hooks


class Hungry(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise torch.OutOfMemoryError("tried to allocate 2 GiB\nand more")


def called_directly(bench, eager, compiled, *inputs):
    """Compares `compiled` with a graph of the one function `eager`, without Dynamo."""
    graph = torch.fx.Graph()
    graph.output((graph.call_function(eager, (graph.placeholder("x"),)),))
    backend = bench.checker.backend(lambda gm, _: lambda x: (compiled(x),), "model")
    run = backend(torch.fx.GraphModule({}, graph), [inputs[0]])
    return [run(x)[0] for x in inputs]


def hungry(x):
    return Hungry.apply(x) if x[0] > 0 else x.clone()


def test_running_out_of_memory_in_eagers_backward(bench):
    inputs = [torch.full((2,), value, requires_grad=True) for value in (-1.0, 1.0, -1.0)]
    for result in called_directly(bench, hungry, torch.clone, *inputs):
        result.sum().backward()
    assert bench.tally.omissions == (Omission("model", Check.GRADIENTS, NotCompared.FAILED, 1, 2, 2, made=2),)
    assert bench.tally.error == "OutOfMemoryError: tried to allocate 2 GiB"


def to_mkldnn(x):
    return x.to_mkldnn()


def test_a_result_whose_numbers_cannot_be_read(bench):
    called_directly(bench, to_mkldnn, lambda x: (x + 1).to_mkldnn(), torch.ones(2))
    assert bench.tally.omissions == (Omission("model", Check.EVERY_RESULT, NotCompared.UNREADABLE),)


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient + torch.randn_like(gradient)


def test_a_backward_that_draws_is_no_fault(bench):
    bench.compile(lambda x: Noisy.apply(x), aot=True)(torch.ones(64, requires_grad=True)).sum().backward()
    assert (bench.faults, bench.tally.backward_skipped) == ([], ((NotCompared.RANDOM, 1),))


def test_gradients_are_missed_only_once_a_backward_runs(bench):
    def bump(part):
        return part.mul_(2).sin()

    result = bench.compile(bump, aot=True)(torch.ones(4, requires_grad=True).clone()[1:])
    assert bench.tally.omissions == ()
    result.sum().backward()
    assert bench.tally.omissions == (Omission("bump", Check.GRADIENTS, NotCompared.SHARED_HISTORY),)
