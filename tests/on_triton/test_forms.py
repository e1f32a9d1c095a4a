"""Each switch of a kernel's form changes the Triton that is generated, and not what it computes."""

import pytest
import torch
from planting import EVERYTHING, line_of, named
from torch._inductor import config
from torch._inductor.utils import run_and_get_code

from torchblame.model.decisions.kinds import Kind

pytestmark = pytest.mark.hooks


def checked_code(function, *inputs):
    def run():
        result, code = run_and_get_code(torch.compile(function), *inputs)
        torch.testing.assert_close(result, function(*inputs), rtol=1e-4, atol=1e-3)
        return "\n".join(code)

    return run


def row_sums(x):
    return x.sin().sum(-1)


def transposed(x, y):
    return x * y.t()


@pytest.mark.parametrize(
    ("function", "shapes", "options", "kind", "name", "sign"),
    [
        (row_sums, [(4, 40)], {}, Kind.REDUCTION, "persistent", "heuristics.persistent_reduction("),
        (row_sums, [(2, 2000)], {}, Kind.REDUCTION, "looped", "heuristics.reduction("),
        (row_sums, [(1, 20000)], {}, Kind.REDUCTION, "split", "_sum_1"),
        (transposed, [(40, 24), (24, 40)], {}, Kind.TILING, "tiling", "YBLOCK"),
        (row_sums, [(4, 40)], {}, Kind.INDEXING, "32-bit", "'xnumel': 'i32'"),
        (row_sums, [(4, 64)], {"triton.use_block_ptr": True}, Kind.BLOCK_PTR, "block", "tl.make_block_ptr"),
    ],
)
def test_a_form_can_be_switched_off(under, device, function, shapes, options, kind, name, sign):
    if kind is Kind.BLOCK_PTR and not hasattr(pytest.importorskip("triton.language"), "advance"):
        pytest.skip("this Triton has no block pointers")
    code = checked_code(function, *(torch.randn(shape, device=device) for shape in shapes))
    with config.patch(options):
        before, outcome = under(EVERYTHING, code)
        decision = named(outcome, kind, name)
        after, outcome = under(EVERYTHING.without([decision.id]), code)
    assert sign in before
    assert sign not in after
    assert decision.id in outcome.refused
    assert decision.source[0].line == line_of(function, "return")


def test_a_cooperative_reduction_can_be_switched_off(under, device, monkeypatch):
    """Its programs wait for each other, so the interpreter, which runs them in turn, cannot launch it."""
    monkeypatch.setattr("torch._inductor.runtime.triton_heuristics.CachingAutotuner.run", lambda *args, **kwargs: None)
    x = torch.randn(2, 500, device=device)

    def code():
        return run_and_get_code(torch.compile(row_sums, options={"triton.force_cooperative_reductions": True}), x)[1][0]

    before, outcome = under(EVERYTHING, code)
    after, _ = under(EVERYTHING.without([named(outcome, Kind.REDUCTION, "cooperative").id]), code)
    assert "RSPLIT" in before
    assert "RSPLIT" not in after


def test_a_switch_holds_for_its_own_kernel_however_the_ops_are_grouped(under, device):
    def two_kernels(x, y):
        first = (x * x.t()).tanh()
        return first, y.cos() * y.t()

    code = checked_code(two_kernels, torch.randn(40, 40, device=device), torch.randn(24, 24, device=device))
    before, outcome = under(EVERYTHING, code)
    product = next(each for each in outcome.of(Kind.LOWERING) if each.name == "aten.mul.Tensor")
    alone = named(under(EVERYTHING.only([Kind.LOWERING], [product.id]), code)[1], Kind.TILING)
    after, _ = under(EVERYTHING.without([alone.id]), code)
    assert alone.id not in {each.id for each in outcome.decisions}
    assert (before.count("YBLOCK : tl.constexpr"), after.count("YBLOCK : tl.constexpr")) == (2, 1)


def test_settings_are_offered_by_the_back_end_in_use(under, device):
    outcome = under(EVERYTHING, checked_code(row_sums, torch.randn(4, 40, device=device)))[1]
    names = {each.name for each in outcome.of(Kind.SETTING)}
    assert "inductor.triton.persistent_reductions" in names
    assert ("inductor.cpp.simdlen" in names) == (device == "cuda")
