"""Each remedy for a lying fake kernel does what its name says."""

import pytest
import torch
from planting import NO_KERNELS, line_of

from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.remedies import Remedy, RemedyKind

OP = "remedies.transposed.default"


@torch.library.custom_op("remedies::transposed", mutates_args=())
def transposed(x: torch.Tensor) -> torch.Tensor:
    return x.t().contiguous().t()


transposed.register_fake(lambda x: x.new_empty(x.shape))


def program(x):
    y = transposed(x.sin())
    return y.cos()


def works():
    x = torch.randn(3, 5)
    try:
        return torch.allclose(torch.compile(program)(x), x.sin().cos())
    except AssertionError:
        return False


@pytest.mark.parametrize(
    ("how", "cures"), [(RemedyKind.CONFORM, True), (RemedyKind.BREAK, True), (RemedyKind.SPLIT, False)]
)
def test_only_remedies_that_drop_the_promise_cure_a_lie_about_strides(under, how, cures):
    remedy = Remedy(how, OP, "" if how is RemedyKind.CONFORM else f"{__file__}:{line_of(program, 'transposed')}")
    assert not under(NO_KERNELS, works)[0]
    right, outcome = under(NO_KERNELS.without([remedy.id]), works)
    assert (right, remedy.id in outcome.refused) == (cures, True)
    assert {"Tensor.sin", "Tensor.cos"} <= {op.name for op in outcome.of(Kind.OP)}
