"""Differences that any correct compiler may cause are not faults."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from torchblame.model.checks.comparison import Judgement, NotCompared
from torchblame.target.compare.trials.nudging import Nudged

pytestmark = pytest.mark.hooks

CLOSE_CALL = "a tie or a threshold falls the other way"


@pytest.fixture
def no_random_rounding(monkeypatch):
    """Random rounding flips a close call only some of the time, so it must not be what finds them."""
    monkeypatch.setattr(Nudged, "nudge", lambda *_, **__: None)


def ulp_above(a, b):
    product = a * b
    return product + (product.nextafter(product + 1) - product).detach()


def test_rounding_less_often_in_bfloat16(bench_with):
    def fused(x, y):
        return (x.float() * (1 + 2**-10) * y.float()).bfloat16()

    bench = bench_with(rtol=0)
    bench.compile(lambda x, y: torch.mul(x, y).float(), {torch.mul: fused})(*torch.randn(2, 256).bfloat16())
    bench.assert_clean()
    worst = bench.tally.worst_rounding
    assert worst.judgement is Judgement.ROUNDING
    assert 1e-3 < worst.eager_error < 1e-2
    assert 1e-3 < worst.compiled_error < 1e-2


def test_a_difference_in_last_digits_is_noted(bench):
    bench.compile(lambda x: torch.mul(x, x), {torch.mul: ulp_above})(torch.randn(64))
    bench.assert_clean()
    assert 0 < bench.tally.worst_rounding.distance < 1e-6


def test_a_value_that_is_all_noise_is_no_measure_of_the_usual_rounding(bench_with):
    def both(x, y):
        product = torch.mul(x, y)
        return product, product / y - x

    bench = bench_with(strict=True)
    bench.compile(both, {torch.mul: ulp_above})(*torch.rand(2, 256).add(1))
    bench.assert_clean()
    assert bench.tally.worst_rounding.distance > 0.5
    assert 0 < bench.tally.usual_rounding < 1e-6
    assert (bench.tally + bench.tally).usual_rounding == bench.tally.usual_rounding


def test_equal_results_leave_no_rounding(bench):
    bench.compile(lambda x: x.sin())(torch.randn(8))
    assert (bench.tally.compared, bench.tally.worst_rounding) == (1, None)


@pytest.mark.parametrize(
    "jump",
    [
        lambda y: y > 0,
        lambda y: torch.where(y > 0, 5.0, y),
        lambda y: y.sign(),
        lambda y: y.ceil(),
        lambda y: y.argmax(),
        lambda y: y.topk(1).indices,
    ],
)
def test_a_value_on_a_discontinuity(bench, no_random_rounding, jump):
    # Eager and float64 are both just below the limit, and two roundings more are just above it.
    x, other = torch.tensor([0.1, 0.5, 0.25]), torch.tensor([0.3, 1.0, 1.0])
    limit = torch.tensor([ulp_above(x[0], other[0]), 0.5, 3.0])

    def nudged(a, b):
        return ulp_above(ulp_above(a, b), 1).where(a < 0.2, a * b)

    compiled = bench.compile(lambda x, other, limit: jump(torch.mul(x, other) - limit), {torch.mul: nudged})
    assert not torch.equal(compiled(x, other, limit), jump(x * other - limit))
    bench.assert_clean()
    assert bench.tally.worst_rounding.judgement is Judgement.ROUNDING


@pytest.mark.parametrize("wrap", [lambda f, *args: f(*args), lambda *args: checkpoint(*args, use_reentrant=False)])
def test_a_relu_mask_that_flips_in_the_gradient(bench_with, no_random_rounding, wrap):
    def gate(x, limit):
        return torch.relu(torch.mul(x, x) - limit)

    x = torch.rand(16, dtype=torch.float64).add(1).requires_grad_()
    limit = torch.zeros(16, dtype=torch.float64).index_put([torch.tensor(3)], (x * x)[3].detach())
    bench = bench_with()
    bench.compile(lambda x, limit: wrap(gate, x, limit), {torch.mul: ulp_above})(x, limit).sum().backward()
    assert x.grad[3] > 0
    bench.assert_clean(backward=1)
    assert bench.tally.worst_rounding.distance > 0.1


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_ties_broken_another_way(bench, dtype):
    def last_first(x):
        return len(x) - 1 - x.flip(0).argsort(stable=True)

    scores = torch.tensor([2, 1, 1, 3, 1, 2, 0, 9], dtype=dtype)
    assert not torch.equal(
        bench.compile(lambda x: torch.argsort(x), {torch.argsort: last_first})(scores), scores.argsort()
    )
    bench.assert_clean()
    assert bench.tally.worst_rounding.detail == CLOSE_CALL


def test_a_tie_in_max_pooling(bench):
    def mirrored(x, size):
        return F.max_pool2d(x.flip(-1), size).flip(-1)

    x = torch.ones(1, 1, 2, 2, requires_grad=True)
    bench.compile(lambda x: F.max_pool2d(x, 2), {F.max_pool2d: mirrored})(x).sum().backward()
    assert x.grad[0, 0, 0, 1] == 1
    bench.assert_clean(backward=1)


def test_a_gradient_that_is_all_cancellation(bench):
    def by_hand(x, *_, **__):
        return (x - x.mean(0)) / (x.var(0, correction=0) + 1e-5).sqrt()

    bias = torch.randn(4, requires_grad=True)
    compiled = bench.compile(lambda x: F.batch_norm(x + bias, None, None, training=True), {F.batch_norm: by_hand})
    for _ in range(20):
        compiled(torch.randn(64, 4)).backward(torch.randn(64, 4))
    bench.assert_clean(compared=20, backward=20)
    assert bench.tally.worst_rounding.distance > 0.1


def test_a_scalar_that_is_all_cancellation(bench):
    compiled = bench.compile(lambda x: torch.sum(x - x.mean()), {torch.sum: lambda x: x.flip(0).cumsum(0)[-1]})
    for _ in range(100):
        compiled(torch.randn(50))
    assert (bench.faults, bench.tally.compared) == ([], 100)


def test_overflow_in_eager_alone(bench):
    def widely(x):
        return x.float().square().mean().sqrt().half()

    compiled = bench.compile(
        lambda x: torch.sqrt(x.square().mean()) + 0 * x[0], inner=lambda gm, _: lambda x: (widely(x),)
    )
    assert compiled(torch.full((4,), 300.0).half()) == 300
    bench.assert_clean()


def test_uninitialised_memory(bench):
    def fresh(x):
        return torch.empty_like(x), x.sin()

    bench.compile(fresh, {torch.empty_like: lambda x: torch.full_like(x, 123.0)})(torch.randn(8))
    assert (bench.faults, bench.tally.compared) == ([], 1)


@pytest.mark.parametrize(("error", "faults", "undecided"), [(1e-7, 0, 0), (1.5e-6, 0, 1), (1e-3, 1, 0)])
def test_without_a_float64_reference_only_a_gross_difference_is_a_fault(bench, error, faults, undecided):
    def halve(x):
        return torch.exp((x.view(torch.int32) - 2**23).view(torch.float32))

    bench.compile(halve, {torch.exp: lambda x: x.exp() * (1 + error)})(torch.rand(8) + 1)
    assert (len(bench.faults), bench.tally.undecided) == (faults, undecided)
    assert ("no float64 reference" in str(bench.tally.first_undecided)) is bool(undecided)


def test_a_copy_where_a_view_was_optional_is_undecided(bench):
    bench.compile(lambda x: torch.reshape(x, (4,)), {torch.reshape: lambda x, _: x.flatten().clone()})(torch.ones(2, 2))
    assert (bench.faults, bench.tally.undecided) == ([], 1)


def noisy(x):
    return torch.tanh(F.dropout(x, 0.5))


def own_stream(x, p, *_):
    return F.dropout(x.t().contiguous(), p).t()


def like_inductor(swap):
    """Draws other numbers than eager, unless it is asked not to."""

    def backend(gm, example_inputs):
        swaps = swap if torch._inductor.config.fallback_random else {**swap, F.dropout: own_stream}
        for node in gm.graph.nodes:
            node.target = swaps.get(node.target, node.target)
        gm.recompile()
        return gm.forward

    return backend


def test_dropout_is_compared_through_a_twin(bench):
    x = torch.randn(8, 8, requires_grad=True)
    torch.manual_seed(1)
    result = bench.compile(noisy, inner=like_inductor({}))(x)
    result.sum().backward()
    bench.assert_clean(backward=1)
    torch.manual_seed(1)
    assert torch.equal(result, own_stream(x, 0.5).tanh())


@pytest.mark.parametrize(
    ("wrong", "value"), [(torch.sin, "output 0"), (lambda x: x.tanh().detach() + x - x.detach(), "gradient of x")]
)
def test_dropout_does_not_hide_a_fault(bench, wrong, value):
    bench.compile(noisy, inner=like_inductor({torch.tanh: wrong}))(
        torch.randn(8, 8, requires_grad=True)
    ).sum().backward()
    assert str(bench.fault.value) == value
    assert bench.fault.eager_error < 1e-6


def test_a_mask_filled_in_another_order_is_not_compared(bench):
    compiled = bench.compile(noisy, {F.dropout: own_stream})
    for _ in range(2):
        compiled(torch.randn(8, 6))
    assert (bench.faults, bench.tally.compared, bench.tally.skipped) == ([], 0, ((NotCompared.RANDOM, 2),))


def test_masks_that_swapped_places_are_not_compared(bench):
    def swapped(gm, example_inputs):
        return lambda x: (F.dropout(x.cos()) * -1 + F.dropout(x.sin()),)

    bench.compile(lambda x: F.dropout(x.sin()) - F.dropout(x.cos()), inner=swapped)(torch.randn(64))
    assert (bench.faults, bench.tally.skipped) == ([], ((NotCompared.RANDOM, 1),))


def test_a_weight_whose_data_is_replaced_keeps_its_gradient(bench):
    def clipped(x, weight):
        weight.data = weight.data.clamp(-0.2, 0.2)
        return x @ weight

    bench.compile(clipped)(torch.randn(3, 4), torch.randn(4, 4, requires_grad=True)).sum().backward()
    assert (bench.faults, bench.tally.backward_compared) == ([], 1)


def test_a_negative_base_is_no_false_alarm(bench):
    bench.compile(lambda x: (-2) ** x, aot=True)(torch.arange(4))
    bench.assert_clean()


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_a_product_may_be_as_coarse_as_the_program_allows(bench, request, precision):
    products, before = torch.backends.mkldnn.matmul, torch.backends.mkldnn.matmul.fp32_precision
    request.addfinalizer(lambda: setattr(products, "fp32_precision", before))
    products.fp32_precision = precision
    coarse = {torch.mm: lambda a, b: a.half().float() @ b.half().float()}
    bench.compile(lambda x: torch.mm(x, x), coarse)(torch.randn(32, 32))
    assert bool(bench.faults) == (precision == "ieee")
