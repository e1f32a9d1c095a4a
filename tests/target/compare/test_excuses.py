"""An excuse needs evidence about the very elements that differ, and exact values have no rounding."""

import random
from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F

from torchblame.model.checks.comparison import Judgement, NotCompared
from torchblame.target.compare.jitter import jittered
from torchblame.target.compare.trials.nudging import Nudged

pytestmark = pytest.mark.hooks


def in_place(state, change):
    state.copy_(torch.sub(state, 2e-6 * change))


def returned(state, change):
    return torch.sub(state, 2e-6 * change)


def beside_bfloat16(state, change):
    return torch.sub(state, 2e-6 * change), state.bfloat16().sin()


def from_bfloat16(state, change):
    return torch.sub(state, 2e-5 * change.bfloat16().float())


@pytest.mark.parametrize("step", [in_place, returned, beside_bfloat16, from_bfloat16])
def test_a_small_update_to_a_large_state(bench, step):
    bench.compile(step, {torch.sub: torch.add})(*torch.randn(2, 16, 32))
    assert bench.fault.compiled_error < 1e-4


def test_a_small_update_goes_wrong_after_calls_that_only_rounded(bench):
    def sloppy(state, change):
        return (state.double() - change.abs()).float() * 3 / 3

    compiled = bench.compile(returned, {torch.sub: sloppy})
    for sign in (1, 1, 1, -1):
        compiled(torch.randn(512), sign * (1 + torch.rand(512)))
    assert bench.fault.call == 4


def column(large, x):
    return torch.stack([large * 1.1 - large.roll(1), torch.tanh(x)], -1)


def row(large, x):
    return torch.stack([large * 1.1 - large.roll(1), torch.tanh(x)])


def joined(large, x):
    return torch.cat([large / 7, torch.tanh(x)])


def masked(large, x):
    return torch.tanh(x).view(16, 16) + torch.full((16, 16), -9e3, dtype=x.dtype).triu(1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("program", [column, row, joined, masked])
def test_small_values_beside_large_ones(bench, program, dtype):
    large, x = 1e8 * torch.rand(256, dtype=dtype), torch.randn(256, dtype=dtype)
    bench.compile(program, {torch.tanh: lambda x: 0.8 * x.tanh()})(large, x)
    assert bench.fault.judgement is Judgement.FAULT


def test_a_difference_that_is_lost_in_the_figures_names_an_element(bench):
    wrong = {torch.tanh: lambda x: x.tanh().index_fill(0, torch.tensor(5), 0.5)}
    bench.compile(column, wrong)(1e8 * torch.rand(16), torch.full((16,), 20.0))
    assert bench.fault.detail == "1 of 32 elements, such as 0.5 for 1 at [5, 1]"


def last_argmax(x, dim):
    return x.shape[dim] - 1 - x.flip(dim).argmax(dim)


@pytest.mark.parametrize(
    "tied",
    [
        lambda x: (x > 0).int(),
        lambda x: (x > 0).float(),
        lambda x: (x * 1.3).clamp(max=1),
        lambda x: F.relu(x * 1.3 - 4),
        lambda x: x.masked_fill(x < 9, -torch.inf),
    ],
)
def test_the_first_of_equal_exact_values_must_win(bench, tied):
    bench.compile(lambda x: torch.argmax(tied(x), 1), {torch.argmax: last_argmax})(torch.randn(8, 24))
    assert bench.fault.eager_error == 0


def test_a_value_on_a_boundary_must_fall_to_the_documented_side(bench):
    edges = torch.tensor([0.1, 0.3, 0.7])
    swap = {torch.bucketize: lambda x, edges: torch.searchsorted(edges, x, right=True)}
    bench.compile(lambda x, edges: torch.bucketize(x, edges), swap)(torch.cat([edges, torch.rand(61)]), edges)
    assert bench.fault.compiled_error == 3 / 64


@pytest.mark.parametrize(("correction", "faults"), [(0, 1), (1, 0)])
def test_running_statistics_are_checked_to_their_last_digits(bench, correction, faults):
    def by_hand(x, mean, variance, *_, **__):
        mean.mul_(0.99).add_(0.01 * x.mean(0))
        variance.mul_(0.99).add_(0.01 * x.var(0, correction=correction))
        return (x - x.mean(0)) * (x.var(0, correction=0) + 1e-5).rsqrt()

    def normalise(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True, momentum=0.01)

    bench.compile(normalise, {F.batch_norm: by_hand})(torch.randn(1024, 16), torch.randn(16), 1 + torch.rand(16))
    assert [str(fault.value) for fault in bench.faults] == ["mutated input variance"] * faults


def test_a_value_is_no_close_call_against_its_own_copy(bench):
    def clipped(x):
        scaled = x * 1.3
        return torch.gt(scaled, scaled.clamp(-1, 1))

    bench.compile(clipped, {torch.gt: torch.ge})(torch.randn(64))
    assert bench.fault.eager_error == 0


def test_a_mask_does_not_make_every_choice_a_close_call(bench):
    def choose(x):
        return torch.argmax(x * 1.3 - 1e9 * (x > 1), 1)

    bench.compile(choose, {torch.argmax: lambda x, dim: x.topk(2).indices[:, 1]})(torch.randn(8, 24))
    assert bench.fault.eager_error == 0


def fake_quantised(x):
    h = F.layer_norm(x, x.shape[-1:])
    step = h.abs().amax() / 7
    return torch.round(h / step) * step


def one_too_low(x):
    return x.round().index_put((torch.tensor(3), torch.tensor(4)), x[3, 4].round() - 1)


@pytest.mark.parametrize(
    ("wrong", "dtype"), [(torch.floor, torch.float32), (torch.floor, torch.bfloat16), (one_too_low, torch.float32)]
)
def test_close_calls_excuse_no_other_element(bench, wrong, dtype):
    bench.compile(fake_quantised, {torch.round: wrong})(torch.randn(512, 1024, dtype=dtype))
    assert bench.fault.judgement is Judgement.FAULT


def encode(x):
    return torch.clamp((x / (x.abs().amax(-1, keepdim=True) / 127)).round(), -127, 127).to(torch.int8)


@pytest.mark.parametrize("limits", [(0, 127), (-127, 110)])
def test_integers_are_judged_by_how_far_off_they_are(bench, limits):
    bench.compile(encode, {torch.clamp: lambda x, *_: x.clamp(*limits)})(torch.randn(32, 64, dtype=torch.bfloat16))
    assert bench.fault.eager_error > 0.05


def test_codes_that_were_rounded_less_often_are_no_fault(bench):
    compiled = bench.compile(encode, inner=lambda gm, _: lambda x: (encode(x.float()),))
    compiled(torch.randn(512, 64, dtype=torch.bfloat16))
    bench.assert_clean()
    assert bench.tally.worst_rounding.distance > 0.05


def test_the_sign_of_a_constant_zero_is_exact(bench):
    def lower(x):
        return x.cos() + torch.copysign(x.sinh(), torch.full_like(x, -0.0))

    x = torch.randn(64, requires_grad=True)
    bench.compile(lower, {torch.copysign: lambda x, _: x.abs()})(x)
    assert bench.fault.compiled_error > 0.1


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_nudging_leaves_exact_values_alone_and_moves_the_others_by_last_digits(dtype):
    x, exact = torch.randn(4096).to(dtype), torch.tensor([0.0, -0.0, 3.0, -0.25, torch.inf], dtype=dtype)
    with Nudged(0):
        moved, same, picked = x * 1.7, exact * 2, x.flip(0).abs()
    assert torch.equal(picked, x.flip(0).abs())
    assert (same.tolist(), same.signbit().tolist()) == ((exact * 2).tolist(), exact.signbit().tolist())
    assert (moved != x * 1.7).float().mean() > 0.2
    torch.testing.assert_close(moved, x * 1.7, rtol=max(torch.finfo(dtype).eps, 1e-9), atol=0)


def test_nudging_writes_to_no_operand():
    x = torch.randn(16, 16)
    before = x.clone()
    with Nudged(0):
        x.sum(0), x @ x, x.t().softmax(0), torch.ops.aten._unsafe_view(x, [256]), x.to(torch.float32)
    assert torch.equal(x, before)


def test_jitter_shows_in_the_integers_that_are_close_calls_and_no_others():
    def program(x):
        return (F.layer_norm(x, (512,)) * 32).round().to(torch.int8), (x > 0).sum(-1)

    x = torch.randn(2048, 512)
    codes, counts = torch.compile(program, backend=jittered(lambda gm, _: gm.forward, 1e-7))(x)
    assert 0 < (codes != program(x)[0]).sum() < 1000
    assert torch.equal(counts, program(x)[1])


@pytest.fixture
def fused_attention():
    """An op that draws its dropout mask inside, as CUDA's attention kernels do."""
    with torch.library._scoped_library("excuses", "FRAGMENT") as library:
        library.define("fused_attention(Tensor x) -> Tensor", tags=[torch.Tag.nondeterministic_seeded])
        library.impl("fused_attention", lambda x: F.dropout((x @ x.T).softmax(-1), 0.3) @ x, "CPU")
        library.impl("fused_attention", torch.empty_like, "Meta")
        yield torch.ops.excuses.fused_attention


@pytest.mark.parametrize(("wrong", "faults"), [(torch.sin, 1), (lambda x: (x * 3).div(3).tanh() * 7 / 7, 0)])
def test_fused_attention_with_dropout_is_compared(bench, fused_attention, wrong, faults):
    bench.compile(lambda x: fused_attention(torch.tanh(x)), {torch.tanh: wrong})(torch.randn(16, 8))
    assert (len(bench.faults), bench.tally.compared, bench.tally.undecided) == (faults, 1, 0)


def test_a_small_column_goes_wrong_after_calls_in_which_a_large_one_rounded(bench):
    def table(a, b, x):
        return torch.stack([torch.sub(a * 1.1, b), torch.tanh(x)], -1)

    swap = {torch.sub: lambda a, b: (a * 3 - b * 3) / 3, torch.tanh: lambda x: x.tanh() * (x < 5)}
    compiled = bench.compile(table, swap)
    for shift in (0, 0, 0, 9):
        compiled(*(1e8 * torch.rand(2, 256)), torch.randn(256) + shift)
    assert bench.fault.call == 4


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize(("other", "faults"), [(torch.add, 1), (lambda a, b: a.float() - b.float(), 0)])
def test_float8_results_are_judged(bench, dtype, other, faults):
    compiled = bench.compile(lambda a, b: (torch.sub(a, b) * 20).to(dtype), {torch.sub: other})
    compiled(*torch.randn(2, 64, 64, dtype=torch.bfloat16))
    assert (len(bench.faults), bench.tally.compared, bench.tally.undecided) == (faults, 1, 0)


def test_integers_too_large_for_float64_are_compared_to_their_last_digit(bench):
    bench.compile(lambda a, b: torch.sub(a, b), {torch.sub: torch.add})(torch.full((8,), 2**62), torch.arange(8))
    assert bench.fault.compiled_error == 7 / 8


@pytest.mark.parametrize("fill", [torch.nan, torch.inf, -torch.inf])
def test_the_lowest_float_is_exact_as_a_fill(bench, fill):
    def mask(x):
        return torch.masked_fill(x, x > 1, torch.finfo(x.dtype).min)

    bench.compile(mask, {torch.masked_fill: lambda x, where, _: x.masked_fill(where, fill)})(torch.randn(64))
    assert (len(bench.faults), bench.tally.undecided) == (1, 0)


@pytest.mark.parametrize(("fill", "unexcused"), [(torch.nan, 1), (torch.inf, 1), (-torch.inf, 0)])
def test_what_rounds_to_the_lowest_float_may_only_overflow(bench, fill, unexcused):
    mask = torch.tensor([0, torch.finfo(torch.float16).min]).half()
    wrong = {torch.add: lambda x, mask: (x + mask).masked_fill(mask < 0, fill)}
    bench.compile(lambda x, mask: torch.add(x, mask), wrong)(torch.tensor([1, -15]).half(), mask)
    assert len(bench.faults) + bench.tally.undecided == unexcused


def one_by_one(x):
    """Returns the partial sums as a loop in float32 gets them."""
    return torch.tensor(list(accumulate(x.flatten())))


def test_a_sum_that_is_round_by_luck_is_not_exact(bench):
    bench.compile(lambda x: torch.cumsum(x, 0), {torch.cumsum: lambda x, _: one_by_one(x)})(torch.rand(30000))
    bench.assert_clean()


def test_the_norms_of_a_list_are_long_sums(bench):
    swap = {torch._foreach_norm: lambda tensors: [one_by_one(x * x)[-1].sqrt() for x in tensors]}
    bench.compile(lambda x: torch._foreach_norm([x])[0], swap)(torch.full((1 << 16,), 0.1))
    bench.assert_clean()


def test_nudging_writes_to_no_tensor_that_an_op_keeps_or_only_reads():
    table, mean, variance = kept = torch.rand(3, 64)
    before = kept.clone()
    with torch.library._scoped_library("excuses", "FRAGMENT") as library, Nudged(0):
        library.define("table(Tensor x) -> Tensor")
        library.impl("table", lambda _: table, "CPU")
        moved = torch.ops.excuses.table(torch.ones(1))
        torch.ops.aten._native_batch_norm_legit_functional(before, None, None, mean, variance, True, 0.1, 1e-5)
    assert torch.equal(kept, before)
    assert not torch.equal(moved, table)


def test_jitter_passes_over_float8():
    x = torch.randn(64)
    compiled = torch.compile(lambda x: x.to(torch.float8_e4m3fn), backend=jittered(lambda gm, _: gm.forward, 1e-7))
    assert torch.equal(compiled(x).float(), x.to(torch.float8_e4m3fn).float())


@pytest.mark.parametrize(
    ("residuals", "swap"),
    [
        (lambda x, w: torch.mv(x, w) - 144, {torch.mv: lambda x, w: (x * w).flip(1).sum(1)}),
        (lambda x, w: torch.mul(x[:, 0], x[:, 1]) - 2, {torch.mul: lambda a, b: (a * 3) * (b / 3)}),
    ],
)
def test_a_product_that_is_round_by_luck_is_not_exact(bench, residuals, swap):
    bench.compile(residuals, swap)(1 + torch.rand(100_000, 64), 1 + torch.rand(64))
    bench.assert_clean()


def test_a_result_that_agrees_with_float64_is_right_however_far_off_eager_is(bench):
    def centred(x):
        return (x + 50).mean(1) - 50

    compiled = bench.compile(centred, inner=lambda gm, _: lambda x: (centred(x.float()).bfloat16(),))
    compiled(torch.randn(6000, 64, dtype=torch.bfloat16))
    bench.assert_clean()
    assert bench.tally.worst_rounding.eager_error > 0.1


@pytest.mark.parametrize(
    "shares",
    [lambda votes: votes.mean(0), lambda votes: votes[0] * 1.3 + 0.1, lambda votes: votes[0] / votes[0].sum(1, True)],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_whole_numbers_that_are_scaled_alike_still_tie(bench, shares, dtype):
    votes = torch.randint(1, 3, (7, 4, 12), dtype=dtype)
    votes[:, :, 5] = votes[:, :, 2] = 3
    bench.compile(lambda votes: torch.argmax(shares(votes), 1), {torch.argmax: last_argmax})(votes)
    assert bench.fault.compiled_error == 1


def test_whole_numbers_that_are_scaled_differently_may_not_tie(bench):
    counts = torch.tensor([[1.0, 5.0], [3.0, 15.0], [7.0, 35.0]])
    compiled = bench.compile(lambda a, b: torch.argmax(a / b, 1), {torch.argmax: last_argmax})
    compiled(counts, torch.tensor([11.0, 55.0]))
    bench.assert_clean()
    assert bench.tally.worst_rounding.distance == 1


@pytest.mark.parametrize("factor", [1.0, 1.06])
def test_one_close_call_does_not_excuse_an_error_in_all_other_elements(bench, factor):
    def gated(x):
        scaled = torch.mul(x, 0.3).exp() * 1.3
        return torch.where(scaled > 1.7, 0, torch.mul(scaled, 0.7))

    def scaled_wrongly(x, by):
        return x.float() * by if by == 0.3 else (x * (by * factor)).bfloat16()

    x = torch.linspace(-2, 0.5, 20).bfloat16()
    x[3] = 0.8945  # It lands on the threshold.
    bench.compile(gated, {torch.mul: scaled_wrongly})(x)
    assert len(bench.faults) == (factor != 1)


@pytest.mark.parametrize(("error", "faults"), [(4e-6, 0), (1e-4, 1)])
def test_the_error_of_a_norms_statistics_does_not_average_out(bench, error, faults):
    def pooled(x):
        return F.batch_norm(x, None, None, training=True).relu().mean((2, 3))

    def with_another_variance(x, *args, **kwargs):
        return torch.batch_norm(x, None, None, None, None, True, 0.1, 1e-5, False) * (1 + error)

    bench.compile(pooled, {F.batch_norm: with_another_variance})(torch.randn(64, 4, 16, 16))
    assert len(bench.faults) == faults


def framed(x):
    return torch.as_strided_copy(x, (4, 8), (8, 2)).sin()


def densely(x, *layout):
    return x.repeat(2).as_strided(*layout).clone()


def test_a_copy_of_a_view_is_exact_and_sees_the_strides_that_it_was_given(bench):
    bench.compile(framed, {torch.as_strided_copy: densely})(torch.randn(64)[::2])
    assert bench.fault.compiled_error > 0.1


def test_a_trial_that_goes_astray_does_not_excuse_a_gross_difference(bench, monkeypatch):
    monkeypatch.setattr(Nudged, "nudge", lambda self, tensor, *_, **__: tensor.add_(torch.randn_like(tensor)))
    bench.compile(lambda x: torch.sin(x), {torch.sin: torch.cos})(torch.randn(64))
    assert "eager is far closer to float64" in str(bench.tally.first_undecided)


def test_a_jump_elsewhere_in_the_graph_does_not_lift_that_doubt(bench, monkeypatch):
    monkeypatch.setattr(Nudged, "nudge", lambda self, tensor, *_, **__: tensor.add_(torch.randn_like(tensor)))
    bench.compile(lambda x: (torch.sin(x), x.relu()), {torch.sin: torch.cos})(torch.randn(64))
    assert "eager is far closer to float64" in str(bench.tally.first_undecided)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "guard",
    [
        lambda x: torch.clamp(x, max=torch.finfo(x.dtype).max * 0.9),
        lambda x: torch.nan_to_num(x),
        lambda x: torch.masked_fill(x, x.isinf(), torch.finfo(x.dtype).max),
    ],
)
def test_a_large_constant_does_not_round_to_infinity(bench, guard, dtype):
    dropped = dict.fromkeys([torch.clamp, torch.nan_to_num, torch.masked_fill], lambda x, *_, **__: x.clone())
    bench.compile(guard, dropped)(torch.tensor([1, torch.inf], dtype=dtype))
    assert "NaN or infinity" in str(bench.fault)


def test_a_second_is_no_rounding_of_a_timestamp_in_float64(bench):
    times, steps = torch.rand(2, 64, dtype=torch.float64)
    bench.compile(lambda t, d: torch.add(t, d), {torch.add: torch.sub})(1.7e9 + 1e3 * times, 0.1 * steps)
    assert bench.fault.eager_error == 0


def test_equal_inputs_that_are_scaled_alike_still_tie(bench):
    scores = torch.rand(4, 12)
    scores[:, 2] = scores[:, 5] = 1.7
    bench.compile(lambda x: torch.argmax((x * 0.3 - 0.1).relu(), 1), {torch.argmax: last_argmax})(scores)
    assert bench.fault.compiled_error == 1


@pytest.mark.parametrize("wrong", [False, True])
def test_an_op_that_draws_in_python_now_and_then_is_no_fault(bench, wrong):
    with torch.library._scoped_library("seldom", "FRAGMENT") as library:
        library.define("flipped(Tensor x) -> Tensor")
        library.impl("flipped", lambda x: x.flip(-1) if random.random() < 0.05 else x.clone(), "CPU")
        library.impl("flipped", torch.empty_like, "Meta")
        compiled = bench.compile(lambda x: torch.sin(torch.ops.seldom.flipped(x)), wrong and {torch.sin: torch.cos})
        random.seed(1)
        for _ in range(60):
            compiled(torch.randn(4, 8))
    assert bool(bench.faults) == wrong
    assert wrong or NotCompared.RANDOM in bench.tally.obstacles


def test_a_nudge_moves_a_constant_slice_that_is_normalised_in_a_narrow_dtype():
    planes = torch.full((4, 8, 144), 0.5, dtype=torch.float16)
    with Nudged(0):
        nudged = F.instance_norm(planes)
    assert not F.instance_norm(planes).any()
    assert 1e-5 < nudged.abs().max() < 1e-4  # A last digit of the mean in float32, over the root of eps.
