"""Each kind of wrong result is reported, with the value that it concerns."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

from torchblame.model.checks.comparison import DifferenceKind, Judgement, NotCompared
from torchblame.model.decisions.plan import Rung
from torchblame.target.decisions.dynamo.splitting import compile_runs
from torchblame.target.decisions.rungs import backend_for, boxed

pytestmark = pytest.mark.hooks


def squash(x):
    return torch.tanh(x)


def steep_tanh(x):
    """The right values with a gradient that is a tenth too large."""
    y = x.tanh()
    return y + 0.1 * (y - y.detach())


@pytest.mark.parametrize(
    ("wrong", "aspect"),
    [
        (lambda x: 0.99 * x.tanh(), DifferenceKind.VALUES),
        (lambda x: x.tanh().index_fill(0, torch.tensor(3), 0), DifferenceKind.VALUES),
        (lambda x: x.tanh() * x.sqrt() / x.sqrt(), DifferenceKind.NON_FINITE),
        (lambda x: x.tanh()[:, None], DifferenceKind.SHAPE),
        (lambda x: x.tanh().double(), DifferenceKind.DTYPE),
        (lambda x: x.tanh().requires_grad_(), DifferenceKind.REQUIRES_GRAD),
        (lambda x: x.tanh_(), DifferenceKind.ALIASING),
        (lambda x: None, DifferenceKind.TYPE),
    ],
)
def test_a_wrong_output(bench, wrong, aspect):
    bench.compile(squash, {torch.tanh: wrong})(torch.randn(5000))
    assert (str(bench.fault.value), bench.fault.aspect) == ("output 0", aspect)


def test_an_output_that_requires_grad_but_is_cut_off_from_the_inputs(bench):
    cut_off = {torch.tanh: lambda x: x.tanh().detach().requires_grad_()}
    bench.compile(squash, cut_off)(torch.randn(8, requires_grad=True))
    assert (str(bench.fault.value), bench.fault.aspect) == ("output 0", DifferenceKind.REQUIRES_GRAD)


def test_a_late_fault_is_told_once_with_its_call_and_figures(bench):
    compiled = bench.compile(squash, {torch.tanh: lambda x: x.clamp(min=-1).tanh()})
    for sign in (1, 1, -1, -1):
        compiled(sign * (2 + torch.rand(8)))
    fault = bench.fault
    assert str(fault).startswith("in call 3 of squash, output 0 has other values than in eager (error against float64")
    assert fault.judgement is Judgement.FAULT
    assert fault.compiled_error > 0.1
    assert 0 < fault.eager_error < 1e-6
    assert (bench.tally.compared, bench.tally.skipped, bench.tally.fault) == (3, ((NotCompared.AFTER_FAULT, 1),), fault)


@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_errors_count_relative_to_the_scale_of_the_tensor(bench, scale):
    bench.compile(lambda x: torch.neg(x), {torch.neg: lambda x: -1.01 * x})(scale * torch.randn(64))
    assert bench.fault.compiled_error == pytest.approx(0.01, rel=0.01)


def test_the_fill_of_a_mask_does_not_hide_a_fault(bench):
    def masked(x):
        return torch.tanh(x).masked_fill(x > 1, -1e9)

    bench.compile(masked, {torch.tanh: lambda x: 0.9 * x.tanh()})(torch.randn(64))
    assert bench.fault.aspect is DifferenceKind.VALUES


def test_a_wrong_comparison_of_exact_numbers(bench):
    bench.compile(lambda x: torch.ge(x, 2), {torch.ge: torch.gt})(torch.arange(4.0))
    assert bench.fault.compiled_error == 0.25


def test_a_wrong_index(bench):
    bench.compile(lambda x: torch.argmax(x.sin(), 1), {torch.argmax: torch.argmin})(torch.randn(8, 8))
    assert (bench.fault.compiled_error, bench.fault.eager_error) == (1, 0)


def test_a_fault_under_autocast(bench):
    compiled = bench.compile(lambda x, w: torch.tanh(x @ w).float(), {torch.tanh: lambda x: 0.8 * x.tanh()})
    with torch.autocast("cpu", dtype=torch.bfloat16):
        compiled(torch.randn(16, 16), torch.randn(16, 16) / 4)
    assert 1e-3 < bench.fault.eager_error < 2e-2


def test_a_fault_in_inference_mode(bench):
    with torch.inference_mode():
        compiled = bench.compile(lambda x: torch.tanh(x.half().float()), {torch.tanh: torch.sin})
        compiled(torch.randn(64))
    assert 1e-5 < bench.fault.eager_error < 1e-3


def test_a_wrongly_updated_buffer(bench):
    def forgetful(x, mean, var, *rest):
        return F.batch_norm(x, mean.clone(), var, *rest)

    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    bench.compile(lambda x: model(x), {F.batch_norm: forgetful})(torch.randn(8, 4))
    assert str(bench.fault.value) == "mutated input model.1.running_mean"


def test_a_write_that_eager_does_not_make(bench):
    bench.compile(squash, {torch.tanh: lambda x: x.tanh_().clone()})(torch.randn(8))
    assert str(bench.fault.value) == "mutated input x"


def test_a_view_that_became_a_copy(bench):
    bench.compile(lambda x: torch.t(x), {torch.t: lambda x: x.t().clone()})(torch.randn(2, 3))
    assert bench.fault.detail == "it overlaps input x only in eager"


def test_two_outputs_that_became_one(bench):
    def pair(x):
        y = x.sin()
        return y, torch.clone(y)

    bench.compile(pair, {torch.clone: lambda x: x})(torch.randn(4))
    assert bench.fault.detail == "it overlaps output 1 only when compiled"


def test_overlap_between_inputs_that_was_lost(bench):
    def bump(whole, part):
        whole.add_(1)
        return part * 2

    def apart(gm, example_inputs):
        return lambda whole, part: gm(whole, part.clone())

    base = torch.randn(8)
    bench.compile(bump, inner=apart)(base[1:], base[3:])
    assert str(bench.fault.value) == "output 0"


def test_a_dropped_op_that_hides_its_write(bench):
    @torch.library.custom_op("comparison::hidden_write", mutates_args=())
    def hidden_write(x: torch.Tensor) -> None:
        x[0] = 7

    hidden_write.register_fake(lambda x: None)
    bench.compile(lambda x: (hidden_write(x), x.sin())[1], aot=True)(torch.randn(4))
    assert bench.fault.aspect is DifferenceKind.VALUES


@pytest.mark.parametrize("aot", [False, True])
def test_a_wrong_gradient(bench, aot):
    layer = nn.Linear(4, 4, bias=False)
    loss = bench.compile(lambda x: torch.tanh(layer(x)), {torch.tanh: steep_tanh}, aot=aot)(torch.randn(3, 4)).sum()
    assert not bench.faults
    loss.backward()
    assert str(bench.fault.value) == "gradient of layer.weight"
    assert bench.fault.compiled_error == pytest.approx(0.1, rel=0.01)


def test_a_lost_gradient(bench):
    x, y = torch.randn(2, 4, requires_grad=True).unbind()
    compiled = bench.compile(lambda x, y: x + torch.tanh(y), {torch.tanh: lambda y: y.tanh().detach()})
    compiled(x.clone(), y.clone()).sum().backward()
    assert (str(bench.fault.value), bench.fault.aspect) == ("gradient of y", DifferenceKind.MISSING_GRADIENT)


def test_a_wrong_gradient_under_checkpointing(bench):
    compiled = bench.compile(lambda x: checkpoint(squash, x, use_reentrant=False), {torch.tanh: steep_tanh}, aot=True)
    compiled(torch.randn(8, requires_grad=True)).sum().backward()
    assert str(bench.fault.value) == "gradient of x"


def test_a_wrong_gradient_when_backward_is_called_from_compiled_code(bench):
    def step(x):
        torch.tanh(x).sum().backward()

    bench.compile(step, {torch.tanh: steep_tanh})(torch.randn(8, requires_grad=True))
    assert str(bench.fault.value) == "gradient of x"


def test_the_symptom_survives_a_partly_eager_backend(bench_with):
    def chain(x):
        return torch.tanh(x.sin()).cos()

    def only_tanh(gm, example_inputs):
        wanted = {node: node.target is torch.tanh for node in gm.graph.nodes if node.op.startswith("call")}
        next(node for node, on in wanted.items() if on).target = steep_tanh
        return compile_runs(gm, example_inputs, wanted, backend_for(Rung.AOT_AUTOGRAD, {}))

    whole, partly = bench_with(), bench_with()
    whole.compile(chain, {torch.tanh: steep_tanh}, aot=True)(torch.randn(8, requires_grad=True)).sum().backward()
    partly.compile(chain, inner=only_tanh)(torch.randn(8, requires_grad=True)).sum().backward()
    assert whole.fault.symptom == partly.fault.symptom == "wrong gradient"
    assert whole.fault != partly.fault


@pytest.mark.parametrize("saved", ["right", "inverted"])
def test_gradients_are_held_against_the_mask_that_compiled_code_drew_itself(bench, saved):
    def dropout(x, p, train):
        keep = torch.rand_like(x) > p
        return x * keep / (1 - p), keep if saved == "right" else ~keep

    def backend(gm, inputs):
        table = {} if torch._inductor.config.fallback_random else {torch.ops.aten.native_dropout.default: dropout}
        return aot_autograd(fw_compiler=boxed, decompositions=table)(gm, inputs)

    compiled = bench.compile(lambda x: torch.native_dropout(x.relu(), 0.5, True)[0].tanh(), inner=backend)
    compiled(torch.randn(256, requires_grad=True)).sum().backward()
    assert [fault.aspect for fault in bench.faults] == [DifferenceKind.SLOPE] * (saved == "inverted")
    assert bench.tally.backward_compared == 1
