"""PYTEST_DONT_REWRITE, since Dynamo must see an `assert` as it was written."""

import pytest
import torch

from torchblame.target.failures import describe


def pick(x, index):
    return x.index_select(0, index)


def checked(x, index):
    torch._dynamo.graph_break()
    raise ValueError("too far from eager")


def asserted(x, index):
    assert x.sum() > index.sum()
    return x.neg()


@pytest.mark.parametrize(("function", "could_be_a_check"), [(pick, False), (checked, True), (asserted, True)])
def test_an_error_from_inside_a_graph_is_no_check_of_the_scripts(function, could_be_a_check):
    with pytest.raises((IndexError, RuntimeError, ValueError)) as raised:
        torch.compile(function, backend="aot_eager")(torch.ones(2), torch.tensor([5]))
    failure = describe(raised.value)
    assert (failure.compiling, failure.could_be_a_check) == (False, could_be_a_check)
