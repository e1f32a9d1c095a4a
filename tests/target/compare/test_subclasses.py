"""Wrapper subclasses, jagged tensors and sparse tensors are compared through the tensors inside them."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.two_tensor import TwoTensor

from torchblame.model.checks.comparison import Judgement, NotCompared
from torchblame.target.compare.copies.snapshots import Snapshot

pytestmark = pytest.mark.hooks


class Packed(torch.Tensor):
    """Integers and their scale. It can be the right side of a product, and little else."""

    @staticmethod
    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype, device=codes.device)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __repr__(self):
        return "Packed"

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, size, stride):
        return Packed(inner["codes"], inner["scale"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func is torch.ops.aten.mm.default:
            return args[0] @ (args[1].codes.to(args[0].dtype) * args[1].scale)
        if func is torch.ops.aten.detach.default:
            return cls(args[0].codes, args[0].scale)
        raise NotImplementedError(func)


def pair():
    return TwoTensor(torch.randn(4, 4), torch.randn(4, 4))


def jagged():
    return torch.nested.nested_tensor([torch.randn(2, 4), torch.randn(5, 4)], layout=torch.jagged)


def squash(x):
    return torch.tanh(x * 2)


def steep_tanh(x):
    y = x.tanh()
    return y + 0.1 * (y - y.detach())


KINDS = {"pair": pair, "pair of pairs": lambda: TwoTensor(pair(), pair()), "jagged": jagged}


@pytest.mark.parametrize("computed", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_healthy_call_on_wrappers(bench, kind, computed):
    x = KINDS[kind]().requires_grad_()
    y = bench.compile(squash, aot=True)(x * 1 if computed else x)
    y.backward(torch.ones_like(y))
    bench.assert_clean(backward=1)


@pytest.mark.parametrize(("wrong", "value"), [(torch.sin, "output 0"), (steep_tanh, "gradient of x")])
@pytest.mark.parametrize("kind", KINDS)
def test_a_fault_inside_wrappers_is_held_against_float64(bench, kind, wrong, value):
    y = bench.compile(squash, {torch.tanh: wrong}, aot=True)(KINDS[kind]().requires_grad_())
    y.backward(torch.ones_like(y))
    assert str(bench.fault.value) == value
    assert 0 < bench.fault.eager_error < 1e-5


@pytest.mark.parametrize("faulty", [False, True])
def test_a_jagged_tensor_that_the_graph_builds(bench, faulty):
    def build(values, offsets):
        return torch.tanh(torch.nested.nested_tensor_from_jagged(values, offsets))

    compiled = bench.compile(build, {torch.tanh: steep_tanh} if faulty else {}, aot=True)
    compiled(torch.randn(7, 4, requires_grad=True), torch.tensor([0, 2, 7])).values().sum().backward()
    assert (bench.tally.backward_compared, len(bench.faults), bench.tally.undecided) == (1, faulty, 0)


@pytest.mark.parametrize("faulty", [False, True])
def test_a_wrapper_that_supports_hardly_any_op(bench, faulty):
    weight = Packed(torch.randint(-9, 9, (4, 4), dtype=torch.int8), torch.rand(4))
    compiled = bench.compile(lambda x, w: torch.tanh(x.mm(w)), {torch.tanh: torch.sin} if faulty else {}, aot=True)
    compiled(torch.randn(3, 4), weight)
    assert (bench.tally.compared, len(bench.faults), bench.tally.undecided) == (1, faulty, 0)


def test_a_wrong_write_inside_a_wrapper(bench):
    def halve_one(x):
        x.b.mul_(0.5)
        return x.tanh()

    bench.compile(lambda x: torch.tanh(x) * 0, {torch.tanh: halve_one})(pair())
    assert str(bench.fault.value) == "mutated input x"


def test_a_result_in_another_wrapping_is_undecided(bench):
    bench.compile(squash, {torch.tanh: lambda x: x.tanh().a})(pair())
    assert (bench.faults, bench.tally.first_undecided.judgement) == ([], Judgement.UNDECIDED)


def test_copies_have_their_own_memory_and_restoring_reaches_inside():
    x = TwoTensor(pair(), pair())
    before = x.b.a.clone()
    snapshot = Snapshot([x, x.b.a], whole_storage=False)
    (copy, inner), _ = snapshot.copies()
    assert copy.b.a is inner
    copy.zero_()
    assert torch.equal(x.b.a, before)
    x.zero_()
    snapshot.restore([x, x.b.a])
    assert torch.equal(x.b.a, before)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("factor", [1, 2])
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_sparse_inputs(bench_with, layout, factor):
    bench, matrix = bench_with(whole_callable=True), torch.randn(5, 5).relu().to_sparse(layout=layout)
    checked = bench.checker.callable(torch.mm, lambda a, b: factor * torch.mm(a, b), "product")
    checked(matrix, torch.randn(5, 3))
    assert (bench.tally.compared, len(bench.faults), bench.tally.undecided) == (1, factor - 1, 0)


@pytest.mark.parametrize("faulty", [False, True])
def test_a_sparse_gradient(bench, faulty):
    def look_up(rows, table):
        return torch.tanh(F.embedding(rows, table, sparse=True))

    compiled = bench.compile(look_up, {torch.tanh: steep_tanh} if faulty else {})
    compiled(torch.tensor([1, 1, 3]), torch.randn(6, 4, requires_grad=True)).sum().backward()
    assert (bench.tally.backward_compared, len(bench.faults), bench.tally.undecided) == (1, faulty, 0)


def test_what_cannot_be_copied_is_named(bench):
    class Tagged(torch.Tensor):
        pass

    bench.compile(lambda x: x.sin())(torch.ones(2).as_subclass(Tagged))
    assert bench.tally.skipped == ((NotCompared.UNCOPYABLE, 1),)
    assert str(bench.tally).endswith("1 with an input that cannot be copied; cannot be compared: Tagged")
