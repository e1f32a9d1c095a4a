"""Each switch in AOTAutograd changes what the compiler does."""

import pytest
import torch
import torch.nn.functional as F
from planting import NO_KERNELS, agrees, aten, gradients_agree, line_of, named
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import decomposition

from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import Plan, Rung

DECOMPOSED = Plan(Rung.DECOMPOSITION)


@pytest.fixture
def plant(monkeypatch):
    def plant(op, function):
        monkeypatch.setitem(decomposition.decompositions, op, function)
        decomposition.fast_random_decomps.cache_clear()

    yield plant
    monkeypatch.undo()
    decomposition.fast_random_decomps.cache_clear()


def leaky(x):
    y = x.sin()
    return F.leaky_relu(y, 0.1)


@pytest.mark.parametrize("plan", [DECOMPOSED, NO_KERNELS], ids=["eager", "inductor"])
def test_a_decomposition_can_be_left_out(under, plant, plan, monkeypatch, device):
    monkeypatch.setenv("CI", "true")  # Inductor is stricter about fallbacks there.
    plant(aten.leaky_relu.default, lambda x, slope=0.01: x.relu())
    check = agrees(leaky, torch.randn(16, device=device))
    right, outcome = under(plan, check)
    guilty = named(outcome, Kind.DECOMPOSITION, "leaky_relu")
    assert not right
    assert guilty.source[0].line == line_of(leaky, "F.leaky_relu")
    assert under(plan.without([guilty.id]), check)[0]
    assert under(Plan(Rung.AOT_AUTOGRAD), check)[0]


def test_a_backward_decomposition_has_one_id_on_every_rung(under, plant):
    def function(x):
        y = x.tanh()
        return y.sin()

    plant(aten.tanh_backward.default, lambda grad, y: grad * (1 - y))
    check = gradients_agree(function, torch.randn(8))
    right, outcome = under(DECOMPOSED, check)
    guilty = named(outcome, Kind.DECOMPOSITION, "tanh_backward")
    assert not right
    assert (guilty.direction, guilty.source[0].line) == ("backward", line_of(function, "tanh"))
    assert under(NO_KERNELS.without([guilty.id]), check)[0]


def test_a_nested_decomposition_knows_its_parent(under, plant):
    plant(aten.leaky_relu.default, lambda x, slope=0.01: aten.hardswish(x))
    outcome = under(DECOMPOSED, agrees(leaky, torch.randn(4)))[1]
    assert named(outcome, Kind.DECOMPOSITION, "hardswish").parent == named(outcome, Kind.DECOMPOSITION, "leaky").id


def test_a_decomposition_that_declines_is_not_offered(under, plant):
    plant(aten.leaky_relu.default, lambda *args: NotImplemented)
    assert not under(DECOMPOSED, agrees(leaky, torch.randn(4)))[1].of(Kind.DECOMPOSITION)


@pytest.mark.parametrize(
    ("op", "key", "function"),
    [
        (aten.cosh.default, "Autograd", lambda x: x.cosh()),
        (aten.square.default, "CompositeImplicitAutograd", lambda x: x.square()),
    ],
)
def test_a_python_dispatcher_kernel_is_a_decomposition(under, op, key, function):
    key = getattr(torch._C.DispatchKey, key)
    check, plan = agrees(function, torch.randn(4)), Plan(Rung.AOT_AUTOGRAD)
    op.py_impl(key)(lambda x: x.sin())
    try:
        right, outcome = under(plan, check)
        assert not right
        assert under(plan.without([named(outcome, Kind.DECOMPOSITION, str(op)).id]), check)[0]
    finally:
        del op.py_kernels[key]
        op._dispatch_cache.clear()


def recording(graphs):
    def compiler(gm, inputs):
        graphs.append([node.target for node in gm.graph.nodes if node.op == "call_function"])
        return gm.forward

    return aot_autograd(fw_compiler=compiler, partition_fn=min_cut_rematerialization_partition)


def graphs_of(function):
    def run():
        graphs = []
        assert gradients_agree(function, torch.randn(8), backend=recording(graphs))()
        return graphs

    return run


@pytest.mark.filterwarnings("ignore:Your compiler for AOTAutograd")
def test_without_the_partitioner_nothing_is_recomputed(under):
    run = graphs_of(lambda x: x.sin().sin().sin())
    (_, backward), outcome = under(Plan(), run)
    partitioner = named(outcome, Kind.PARTITIONER)
    assert aten.sin.default in backward
    assert "aten.sin.default" in partitioner.ops
    assert aten.sin.default not in under(Plan().without([partitioner.id]), run)[0][1]


def test_inductors_partitioner_has_the_id_that_it_has_a_rung_lower(under):
    check = gradients_agree(lambda x: x.exp().sin().sin(), torch.randn(8))
    partitioner = named(under(DECOMPOSED, check)[1], Kind.PARTITIONER)
    right, outcome = under(NO_KERNELS.without([partitioner.id]), check)
    assert right
    assert partitioner.id in outcome.refused


@pytest.mark.filterwarnings("ignore:Your compiler for AOTAutograd")
def test_without_cse_equal_nodes_stay_apart(under):
    run = graphs_of(lambda x: x.sin() + x.sin())
    (forward, _), outcome = under(Plan(), run)
    assert forward.count(aten.sin.default) == 1
    assert under(Plan().without([named(outcome, Kind.CSE).id]), run)[0][0].count(aten.sin.default) == 2
