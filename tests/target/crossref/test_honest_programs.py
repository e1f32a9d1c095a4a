"""An honest program gets no report, and computes what it computes unchecked."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import torchblame
from torchblame import Skip

pytestmark = pytest.mark.hooks


def training():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Dropout(), nn.Flatten(), nn.Linear(16, 5)
    )
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    for batch in (4, 1, 3):
        F.cross_entropy(model(torch.randn(batch, 3, 4, 4)), torch.randint(5, (batch,))).backward()
        optimizer.step()
    return list(model.parameters())


def random_streams():
    generator = torch.Generator().manual_seed(1)
    return torch.rand(3), torch.randperm(5, generator=generator), torch.ones(9).bernoulli_(0.5), torch.randn(2)


def in_place_and_out():
    x, out = torch.randn(3, 4), torch.empty(0)
    torch.add(x, 1, out=out)
    out[1:].mul_(2).t_()
    return out.unsqueeze_(0).resize_(2, 3)


def data_dependent():
    x = torch.randn(4, 3)
    return x.nonzero(), x[x > 0], x.round().unique(), x.sum().item(), torch.equal(x, x), x[x > 9]


def conjugate_views():
    x = torch.randn(3, 3, dtype=torch.cfloat)
    return torch.linalg.pinv(x), x.mH @ x


def inference_with_autocast():
    layer = nn.Linear(4, 4)
    with torch.inference_mode(), torch.autocast("cpu", dtype=torch.bfloat16):
        x = layer(torch.randn(2, 3, 4))
        return torch.einsum("bij,bkj->bik", x, torch.randn(2, 3, 4)).transpose(0, 1).reshape(-1).contiguous()


def results_left_out():
    norm = nn.BatchNorm1d(3).eval()
    with torch.no_grad():
        return norm(torch.randn(2, 3).bfloat16())


def transforms():
    return torch.vmap(torch.func.grad(lambda x: (x.sin() * x).sum()))(torch.randn(3, 4))


def recomputation():
    x = torch.randn(4, requires_grad=True)
    return torch.autograd.grad(checkpoint(lambda x: F.dropout(x).exp(), x, use_reentrant=False).sum(), x)


def control_flow():
    weight = torch.randn(3, requires_grad=True)
    out = torch.cond(weight.sum() > 0, lambda x: x * weight, lambda x: x - weight, (torch.randn(3),))
    return out, torch.autograd.grad(out.sum(), weight)


def other_tensors():
    x = torch.randn(3, 3)
    nested = torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged)
    return x.to_sparse() @ x, nested.sin().values(), (TwoTensor(x, x + 1) * 2).b


@pytest.mark.parametrize(
    "program",
    [
        training,
        random_streams,
        in_place_and_out,
        data_dependent,
        conjugate_views,
        inference_with_autocast,
        results_left_out,
        transforms,
        recomputation,
        control_flow,
        other_tensors,
    ],
)
def test_same_results_and_no_report(program):
    torch.manual_seed(0)
    expected = program()
    torch.manual_seed(0)
    with torchblame.crossref() as result:
        actual = program()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert not result.mismatches, str(result)
    assert result.coverage.fake_runs > 0


def test_skipped_calls_are_counted_by_reason():
    x, sparse = torch.ones(2), torch.ones(2).to_sparse()
    pair = TwoTensor(x, x)
    with torchblame.crossref() as result:
        torch.equal(x, x)
        sparse.neg()
        pair.sin()
    assert result.coverage.skipped == {Skip.DATA_DEPENDENT: 1, Skip.SUBCLASS: 1, Skip.NOT_STRIDED: 1}
    assert result.coverage.checked == 2  # The two halves of the pair.


def test_tensors_without_data_are_not_checked(define):
    op = define(lambda x: x * 2, lambda x: x.new_empty(1))
    with torchblame.crossref() as result:
        op(torch.ones(3, device="meta"))
        with torch._subclasses.FakeTensorMode():
            op(torch.ones(3))
    assert str(result).startswith("nothing was checked")


@pytest.mark.parametrize("shape", [(1, 4), (0, 4)])
def test_strides_that_address_nothing(define, shape):
    op = define(lambda x: x * 2, lambda x: torch.empty_strided(x.shape, (99, 1)))
    with torchblame.crossref(scope="custom") as result:
        op(torch.ones(shape))
    assert (result.mismatches, result.coverage.checked) == ((), 1)


def test_size_declared_as_data_dependent(define):
    op = define(lambda x: x[x[:, 0] > 0], lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size(), 2))
    with torchblame.crossref(scope="custom") as result:
        op(torch.ones(3, 2))
        op(-torch.ones(3, 2))
    assert (result.mismatches, result.coverage.checked) == ((), 2)


def test_declared_write_to_memory_shared_with_another_argument(namespace):
    @torch.library.custom_op(f"{namespace}::put", mutates_args=["out"])
    def put(x: torch.Tensor, out: torch.Tensor) -> None:
        out.copy_(x + 1)

    buffer = torch.zeros(4)
    with torchblame.crossref(scope="custom") as result:
        put(buffer[::2], buffer[1::2])
    assert (result.mismatches, result.coverage.checked) == ((), 1)


def test_fake_registered_after_a_first_try(namespace):
    @torch.library.custom_op(f"{namespace}::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    with torchblame.crossref(scope="custom") as result:
        double(torch.ones(3))
        double.register_fake(lambda x: torch.empty_like(x))
        double(torch.ones(3))
    assert (result.mismatches, result.coverage.checked) == ((), 1)


def test_fake_that_follows_the_default_dtype(define):
    op = define(lambda x: torch.zeros(3), lambda x: torch.empty(3))
    x = torch.ones(3)
    with torchblame.crossref() as result:
        op(x)
        torch.set_default_dtype(torch.float64)
        try:
            op(x)
        finally:
            torch.set_default_dtype(torch.float32)
    assert (result.mismatches, result.coverage.checked) == ((), 2)


def test_real_kernel_runs_once_even_when_it_would_serve_as_the_fake(namespace):
    calls = []
    torch.library.define(f"{namespace}::op", "(Tensor x) -> Tensor")
    torch.library.impl(f"{namespace}::op", "default", lambda x: calls.append(x) or x * 2)
    with torchblame.crossref(scope="custom") as result:
        getattr(torch.ops, namespace).op(torch.ones(3))
    assert (len(calls), result.mismatches, result.coverage.skipped[Skip.NO_FAKE]) == (1, (), 1)


@pytest.mark.filterwarnings("ignore:.*autograd kernel was not registered")
def test_custom_kernel_keeps_conjugates_and_gradients(define):
    op = define(lambda x: (x.conj() * x).real.clone(), lambda x: torch.empty(x.shape))
    x = torch.tensor([1 + 2j], requires_grad=True)
    with torchblame.crossref() as result:
        out = op(x)
        out.backward()
    assert (out.item(), x.grad.item(), result.mismatches) == (5, 2 + 4j, ())


def test_error_of_the_real_op_passes_through():
    with torchblame.crossref() as result, pytest.raises(RuntimeError, match="cannot be multiplied"):
        torch.ones(2, 3) @ torch.ones(2, 3)
    assert result.mismatches == ()
