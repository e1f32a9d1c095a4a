"""What would be a device-side assert on a GPU is foreseen. The CPU's own kernels say what that is."""

import pytest
import torch

from torchblame.target.compare.trials.bounds import check_indices

aten = torch.ops.aten
TABLE, MASK = torch.ones(3, 5), torch.tensor([True, False, False])
CALLS = {
    aten.index.Tensor: lambda index: (TABLE, [MASK, index]),
    aten.index_put_.default: lambda index: (TABLE.clone(), [None, index], torch.ones(())),
    aten.gather.default: lambda index: (TABLE, -1, index[None]),
    aten.scatter_add.default: lambda index: (TABLE, 0, index[None], TABLE),
    aten.index_select.default: lambda index: (TABLE, 1, index),
    aten.embedding.default: lambda index: (TABLE, index),
    aten.take.default: lambda index: (TABLE, index),
}


def raises(function, *args):
    try:
        function(*args)
    except (IndexError, RuntimeError):
        return True
    return False


@pytest.mark.parametrize("op", CALLS, ids=str)
def test_it_refuses_just_the_indices_that_the_op_does(op):
    calls = [CALLS[op](torch.tensor([0, index])) for index in range(-17, 17)]
    assert [raises(check_indices, op, args, {}) for args in calls] == [raises(op, *args) for args in calls]
