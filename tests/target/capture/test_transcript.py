"""A call that is written down as a script gives the same results, bit for bit."""

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from higher_order_programs import PROGRAMS, inputs_for, looped, mapped, scanned
from torch.testing._internal.two_tensor import TwoTensor

from torchblame.target.capture.spelling import UnspellableError
from torchblame.target.higher_order.bodies import bodies_in
from torchblame.target.higher_order.plain import made_plain

pytestmark = pytest.mark.hooks


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


def indexing(x):
    y = -(x[1:, None, ::2] ** 2)
    y[0, ..., -1] = float("inf")
    return y, x.T.to(torch.float64), -1 - x.long()


def blocks(x):
    with torch.autocast("cpu", torch.bfloat16):
        y = x @ x
        with torch.no_grad():
            z = y.sin()
    return y, z, x @ x


def same(actual, expected):
    torch.testing.assert_close(list(actual), list(expected), rtol=0, atol=0, check_stride=True)
    assert [each.requires_grad for each in actual] == [each.requires_grad for each in expected]
    return True


@pytest.mark.parametrize(
    "function",
    [
        indexing,
        blocks,
        torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.GELU()),
        lambda x: F.dropout(x, 0.5) + torch.rand_like(x),
        lambda x: torch.linalg.norm(torch.fft.rfft(x), dim=0) + torch.ops.aten.sum.dim_IntList(x, [0])[:3],
        lambda x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)),
        lambda x: torch.utils.checkpoint.checkpoint(torch.tanh, x, use_reentrant=False),
        lambda x: Doubled.apply(x),
    ],
    ids=["indexing", "blocks", "module", "random", "namespaces", "cond", "checkpoint", "function"],
)
def test_ops(transcribed, function):
    expected, _, again = transcribed(function, torch.randn(4, 4, requires_grad=True))
    torch.manual_seed(1)
    assert same(again(), expected)


@pytest.mark.parametrize("program", PROGRAMS)
def test_higher_order_ops_are_traced_again_with_their_bodies(transcribed, program):
    expected, written, again = transcribed(program, *inputs_for(program))
    assert same(again(), expected)
    bodies = []

    def backend(gm, inputs):
        bodies.extend(body.title for body in bodies_in(gm))
        return made_plain(gm)

    assert same(again(lambda function: torch.compile(function, backend=backend, fullgraph=True)), expected)
    count = len(bodies)
    torch.compile(program, backend=backend, fullgraph=True)(*inputs_for(program))
    assert bodies[:count] == bodies[count:] != []
    assert ("fullgraph=True" in written.keywords) == (program in (scanned, looped, mapped))
    lines = [source[0].text for helper in written.helper_sources.values() for source in helper.values()]
    assert any("torch.tanh(" in line for line in lines)


def write_then_read(a, b):
    a.mul_(2)
    return (b.clone(),)


@pytest.mark.parametrize(
    "views",
    [
        lambda x: (x, x[1:]),
        lambda x: (x[:, 1], x[2]),
        lambda x: (x.t(), x[0].expand(3, 6)),
        lambda x: (x.cfloat(), x.cfloat().conj()),
        lambda x: (x, x[:0]),
    ],
    ids=["inside", "crossing", "strided", "conjugate", "empty"],
)
def test_inputs_keep_their_layout_and_their_overlap(transcribed, views):
    expected, _, again = transcribed(write_then_read, *views(torch.randn(5, 6)))
    assert same(again(), expected)


def test_the_modes_around_the_call_come_along(transcribed):
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        expected, _, again = transcribed(lambda x: x @ x, torch.randn(4, 4, requires_grad=True))
    assert expected[0].dtype is torch.bfloat16
    assert same(again(), expected)


def test_symbolic_sizes_stay_symbolic_and_no_others_become_so(transcribed):
    x, shapes = torch.randn(5, 7), []
    torch._dynamo.mark_dynamic(x, 1)
    expected, _, again = transcribed(lambda x: x.view(x.size(1), -1).sum(0), x)

    def backend(gm, inputs):
        examples = [node.meta["example_value"] for node in gm.graph.find_nodes(op="placeholder")]
        shapes.extend([type(size) for size in each.shape] for each in examples if isinstance(each, torch.Tensor))
        return gm

    assert same(again(lambda function: torch.compile(function, backend=backend)), expected)
    assert shapes == [[int, torch.SymInt]]


def test_what_has_no_text_is_refused_by_name(transcribed):
    x = torch.ones(4)
    with pytest.raises(UnspellableError, match="different dtypes"):
        transcribed(lambda a, b: a + b, x, x.view(torch.int32))


def test_a_size_that_was_fixed_on_the_way_starts_out_symbolic_again(transcribed):
    _, program, _ = transcribed(lambda x: x * int(x.size(0)), torch.randn(5, 7), dynamic=True)
    assert [each.symbolic for each in program.inputs if each.form] == [(0, 1)]


def test_a_wrapper_subclass_is_not_written_down(transcribed):
    with pytest.raises(UnspellableError, match="a tensor of type TwoTensor"):
        transcribed(lambda x: x.sin(), TwoTensor(torch.ones(2), torch.ones(2)))


def test_a_collective_is_not_written_down(transcribed):
    with pytest.raises(UnspellableError, match="communication with other processes"):
        transcribed(lambda x: torch.ops._c10d_functional.all_reduce(x, "sum", "no such group"), torch.ones(2))
