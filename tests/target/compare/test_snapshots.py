"""Copies of a call's inputs."""

import pytest
import torch

from torchblame.target.compare.copies.snapshots import Snapshot


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("size", [10, 3_000_001])
def test_a_copy_of_a_view_has_its_numbers_and_its_place(size, wide):
    view = torch.arange(size, dtype=torch.float32)[3::2]
    snapshot = Snapshot([view], whole_storage=False)
    snapshot.copies(wide=wide)[0][0].zero_()
    (copy,), _ = snapshot.copies(wide=wide)
    assert (copy.dtype, copy.storage_offset(), copy.stride()) == (torch.float64 if wide else torch.float32, 3, (2,))
    assert torch.equal(copy, view.to(copy.dtype))


def test_restoring_undoes_a_write_and_leaves_the_rest_of_the_storage_alone():
    whole = torch.arange(8.0)
    snapshot = Snapshot([whole[2:5]], whole_storage=False)
    whole.neg_()
    snapshot.restore([whole[2:5]])
    assert whole.tolist() == [0, -1, 2, 3, 4, -5, -6, -7]
