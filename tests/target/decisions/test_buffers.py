"""The switches that give a kernel other memory: they cure what memory is to blame for, and hide nothing else."""

import pytest
import torch
from planting import EVERYTHING, agrees, line_of, named
from torch._inductor import config, ir, lowering  # noqa: F401  It registers the extern kernels.
from torch._inductor.select_algorithm import extern_kernels
from torch._inductor.utils import run_and_get_code

from torchblame.model.decisions.kinds import Kind


def spectrum(x):
    pairs = x @ x
    numbers = torch.view_as_complex(pairs.view(4, 2, 2))
    other = pairs.sin() @ x
    return torch.view_as_real(torch.fft.fft(numbers * other.sum())) + 1


@pytest.fixture
def forgotten_aliases(monkeypatch):
    monkeypatch.setattr(ir.FallbackKernel, "get_inputs_that_alias_output", lambda self: [])


@pytest.mark.filterwarnings("ignore:Torchinductor does not support code generation for complex")
@pytest.mark.parametrize("in_place", [True, False])
def test_one_switch_keeps_live_memory_from_being_reused_in_place_or_later(under, forgotten_aliases, in_place):
    check = agrees(spectrum, torch.linspace(-0.5, 0.6, 16).view(4, 4))
    with config.patch(inplace_buffers=in_place, reorder_for_locality=False, reorder_for_peak_memory=False):
        right, outcome = under(EVERYTHING, check)
        reuses = outcome.of(Kind.BUFFER_REUSE)
        (guilty,) = [each for each in reuses if each.source[0].line == line_of(spectrum, "pairs = ")]
        assert not right
        assert guilty.name == "reuse of the buffer of aten.mm.default"
        assert guilty.source[1].line == line_of(spectrum, "other = ")
        right, cured = under(EVERYTHING.without([guilty.id]), check)
        assert right
        assert cured.of(Kind.BUFFER_REUSE) == [each for each in reuses if each is not guilty]
        assert not under(EVERYTHING.only([Kind.BUFFER_REUSE], [guilty.id]), check)[0]


def test_with_reuse_off_a_kernel_still_gets_the_same_memory_and_its_old_contents(under, monkeypatch):
    addresses = []

    def adding(left, right, *, out):
        addresses.append(out.data_ptr())
        return out.add_(left @ right) if len(addresses) == 3 else torch.mm(left, right, out=out)

    monkeypatch.setattr(extern_kernels, "mm", adding)
    x = torch.randn(4, 4)
    result, outcome = under(EVERYTHING.only([Kind.BUFFER_REUSE]), lambda: torch.compile(lambda x: x @ x @ x @ x)(x))
    assert outcome.refused
    assert addresses[0] == addresses[2]
    torch.testing.assert_close(result, x @ x @ x @ x + x @ x)


@torch.library.custom_op("torchblame_buffers::negated", mutates_args=())
def negated(x: torch.Tensor) -> torch.Tensor:
    return x.clone()._neg_view()


negated.register_fake(torch.empty_like)


def two_readers(x):
    y = negated(x)
    return y.exp() + y.t().sin()


def test_a_copy_of_a_fallbacks_result_cures_all_its_readers_and_changes_no_kernel(under):
    x = torch.randn(4, 4)

    def run():
        result, (code,) = run_and_get_code(torch.compile(two_readers), x)
        return torch.allclose(result, two_readers(x), atol=1e-5), code[code.index("cpp_fused") : code.index("def call")]

    (right, kernels), outcome = under(EVERYTHING, run)
    fallback = named(outcome, Kind.FALLBACK)
    assert not right
    assert fallback.name == "torchblame_buffers.negated.default"
    assert fallback.source[0].line == line_of(two_readers, "y = ")
    assert under(EVERYTHING.without([fallback.id]), run)[0] == (True, kernels)


@pytest.mark.filterwarnings("ignore:Torchinductor does not support code generation for complex")
def test_a_fallback_that_returns_a_view_is_not_copied(under):
    outcome = under(EVERYTHING, agrees(spectrum, torch.eye(4)))[1]
    names = {each.name for each in outcome.of(Kind.FALLBACK)}
    assert "aten._fft_c2c.default" in names
    assert not [name for name in names if "view" in name]
