"""The program cannot tell that it is being checked, and what it does around a call causes no false alarm."""

import gc
import random

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from torchblame.model.checks.comparison import NotCompared
from torchblame.model.decisions.plan import Rung
from torchblame.target.compare.copies.snapshots import Snapshot
from torchblame.target.decisions.rungs import backend_for

pytestmark = pytest.mark.hooks

AOT = backend_for(Rung.AOT_AUTOGRAD, {})


def test_training_gives_the_same_bits_and_random_stream(bench):
    def train(compile_model):
        torch.compiler.reset()
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout(0.3))
        compiled, optimizer = compile_model(lambda x: model(x)), torch.optim.SGD(model.parameters(), lr=0.1)
        for rows in (6, 5, 7):
            with torch.autocast("cpu", dtype=torch.bfloat16):
                loss = compiled(torch.randn(rows, 4)).square().sum()
            loss.backward()
            optimizer.step()
        return [*model.state_dict().values(), torch.get_rng_state()]

    checked = train(lambda model: bench.compile(model, aot=True))
    assert all(map(torch.equal, checked, train(lambda model: torch.compile(model, backend=AOT))))
    bench.assert_clean(compared=3, backward=3)


def test_copies_keep_geometry_overlap_and_oddities():
    base = torch.randn(100, 6)
    odd = [torch._efficientzerotensor(3), torch.randn(3, dtype=torch.cfloat).conj(), torch.empty(0, 2)]
    tensors = [base[50:54].t(), base[52, ::2], torch.ones(1).expand(4), *odd]
    copies, _ = Snapshot(tensors, whole_storage=False).copies()
    for copy, tensor in zip(copies, tensors, strict=True):
        assert (copy.stride(), copy.storage_offset()) == (tensor.stride(), tensor.storage_offset())
        assert (copy._is_zerotensor(), copy.is_conj()) == (tensor._is_zerotensor(), tensor.is_conj())
        assert torch.equal(copy.clone(), tensor.clone())
    copies[1].fill_(9)
    assert copies[0][0, 2] == 9 != base[52, 0]


def test_retain_graph_and_a_second_backward(bench):
    x = torch.randn(8, requires_grad=True)
    loss = bench.compile(lambda x: x.sin().exp().sum(), aot=True)(x)
    loss.backward(retain_graph=True)
    loss.backward()
    torch.testing.assert_close(x.grad, 2 * x.sin().exp() * x.cos())
    bench.assert_clean(backward=1)


@pytest.mark.parametrize("aot", [False, True])
def test_gradients_asked_for_some_inputs_and_outputs(bench, aot):
    x, y = (torch.randn(4, requires_grad=True) for _ in range(2))
    used, _ = bench.compile(lambda x, y: (x * y, y.exp()), aot=aot)(x, y)
    torch.autograd.grad(used.sum() + y.sum(), x)
    bench.assert_clean(backward=1)


@pytest.mark.parametrize("aot", [False, True])
def test_outputs_that_feed_each_other_or_are_views(bench, aot):
    def several(x):
        h = x.sin()
        return h, h.exp(), h[:2], x[1:]

    x = torch.randn(4, requires_grad=True)
    sum(out.square().sum() for out in bench.compile(several, aot=aot)(x)).backward()
    bench.assert_clean(backward=1)


def test_a_later_write_to_a_view_of_an_output(bench):
    left, right = bench.compile(lambda x: ((h := x.sin())[:2], h[2:]))(torch.randn(4, requires_grad=True))
    (right.square().sum().detach() + left.mul_(3).sum()).backward()
    assert (bench.faults, bench.tally.backward_skipped) == ([], ((NotCompared.SHARED_HISTORY, 1),))


@pytest.mark.parametrize("aot", [False, True])
def test_a_computed_input_that_is_written_to(bench, aot):
    h = torch.randn(4, requires_grad=True) * 2
    (bench.compile(lambda h: h.mul_(3).cos().sum(), aot=aot)(h) + h.sum()).backward()
    bench.assert_clean(backward=1)


def test_a_view_with_history_that_is_written_to(bench):
    h = torch.randn(4, requires_grad=True) * 2
    (bench.compile(lambda part: part.mul_(3).sum())(h[:2]) + h.sum()).backward()
    assert (bench.faults, bench.tally.backward_skipped) == ([], ((NotCompared.SHARED_HISTORY, 1),))


def test_calls_that_feed_each_other_and_share_a_weight(bench):
    weight, h = torch.randn(4, 4, requires_grad=True), torch.randn(4, requires_grad=True)
    cell = bench.compile(lambda h: torch.tanh(weight @ h), aot=True)
    cell(cell(cell(h))).sum().backward()
    bench.assert_clean(compared=3, backward=3)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_around_the_call(bench, reentrant):
    x, compiled = torch.randn(4, requires_grad=True), bench.compile(lambda x: x.sin().exp(), aot=True)
    checkpoint(lambda x: compiled(x).cos(), x, use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(x.sin().exp().cos().sum(), x)[0])
    bench.assert_clean(compared=2, backward=1)


def test_views_under_no_grad(bench):
    with torch.no_grad():
        bench.compile(lambda x: (x[1:], x.sin()), aot=True)(torch.randn(4, requires_grad=True))
    bench.assert_clean()


def test_compiled_autograd_and_its_list_inputs(bench):
    x = torch.randn(4, requires_grad=True)
    loss = bench.compile(lambda x: x.sin().sum(), aot=True)(x)
    with torch._dynamo.compiled_autograd._enable(lambda gm: bench.compile(gm, aot=True, fullgraph=True)):
        loss.backward()
    torch.testing.assert_close(x.grad, x.cos())
    assert (bench.faults, bench.tally.compared) == ([], 2)
    assert bench.tally.backward_skipped == ((NotCompared.COMPILED_AUTOGRAD, 1),)


def test_an_op_with_declared_effects_runs_once(bench):
    log = []

    @torch.library.custom_op("comparison::log", mutates_args=())
    def note(x: torch.Tensor) -> torch.Tensor:
        log.append(x)
        return x.clone()

    note.register_fake(torch.empty_like)
    torch.fx.node.has_side_effect(torch.ops.comparison.log.default)
    bench.compile(lambda x: note(x).sin())(torch.randn(4))
    assert (len(log), bench.tally.skipped) == (1, ((NotCompared.SIDE_EFFECT, 1),))


def test_an_op_that_neither_returns_nor_writes_is_not_repeated_for_each_call(bench):
    log = []

    @torch.library.custom_op("comparison::count", mutates_args=())
    def count(x: torch.Tensor) -> None:
        log.append(x)

    count.register_fake(lambda x: None)
    compiled = bench.compile(lambda x: (count(x), x.sin())[1])
    for _ in range(5):
        compiled(torch.randn(4))
    assert (len(log), bench.tally.skipped) == (1 + 5, ((NotCompared.SIDE_EFFECT, 5),))


def test_a_collective_that_the_program_did_not_make_is_not_made(bench):
    graph = torch.fx.Graph()
    reduce = torch.ops._c10d_functional.all_reduce.default
    graph.output((graph.call_function(reduce, (graph.placeholder("x"), "sum", "no such group")),))
    backend = bench.checker.backend(lambda gm, _: lambda x: (x,), "reduce")
    backend(torch.fx.GraphModule({}, graph), [torch.ones(2)])(torch.ones(2))
    assert bench.tally.skipped == ((NotCompared.COLLECTIVE, 1),)


def test_a_tensor_that_the_graph_holds_is_written_once(bench):
    graph, count = torch.fx.Graph(), torch.zeros(())
    graph.output((graph.call_method("add", (graph.call_method("add_", (graph.get_attr("count"), 1)), 0)),))
    compiled = bench.checker.backend(lambda gm, _: gm.forward, "tick")(
        torch.fx.GraphModule({"count": count}, graph), []
    )
    assert (compiled(), count) == ((1,), 1)
    bench.assert_clean()


def test_an_error_in_eager_alone_leaves_the_modes_as_they_were(bench):
    def pick(x, index):
        with torch.no_grad(), torch.autocast("cpu"):
            return torch.take(x, index)

    assert bench.compile(pick, {torch.take: lambda x, i: x[i % 2]})(torch.ones(2), torch.tensor([5])) == 1
    assert bench.tally.skipped == ((NotCompared.FAILED, 1),)
    assert torch.is_grad_enabled()
    assert not torch.is_autocast_enabled("cpu")
    assert torch.autocast_increment_nesting() == 1 + torch.autocast_decrement_nesting() == 1


def test_a_view_that_was_made_a_leaf(bench):
    bench.compile(lambda x: x.sin(), aot=True)(torch.randn(4).view(2, 2).requires_grad_()).sum().backward()
    bench.assert_clean(backward=1)


def live_snapshots():
    return sum(type(thing) is Snapshot for thing in gc.get_objects())


def test_copies_are_freed_with_or_without_a_backward(bench):
    x, compiled = torch.randn(4, requires_grad=True), bench.compile(lambda x: F.gelu(x).sum(), aot=True)
    compiled(x)
    gc.collect()
    before = live_snapshots()
    finished = [compiled(x) for _ in range(5)]
    assert live_snapshots() == before + 5
    sum(finished).backward()
    compiled(x)
    assert live_snapshots() == before
    kept = [compiled(x) for _ in range(40)]
    assert live_snapshots() == before + 32 < before + len(kept)
    assert bench.tally.backward_skipped == ()
    sum(kept).backward()
    assert bench.tally.backward_skipped == ((NotCompared.BACKLOG, 8),)


@torch.library.custom_op("torchblame_transparency::shaken", mutates_args=())
def shaken(x: torch.Tensor) -> torch.Tensor:
    return x * random.uniform(0.5, 1.5) + numpy.random.normal()


shaken.register_fake(torch.empty_like)


def test_an_op_that_draws_from_python_and_numpy_is_no_fault_and_leaves_their_streams_as_they_would_be(bench):
    def drawn_after(function):
        random.seed(0)
        numpy.random.seed(0)
        function(torch.ones(8))
        return random.random(), numpy.random.normal()

    assert drawn_after(bench.compile(lambda x: shaken(x) * 2)) == drawn_after(shaken)
    assert (bench.faults, bench.tally.compared) == ([], 1)
