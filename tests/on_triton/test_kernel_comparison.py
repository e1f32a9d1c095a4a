"""The kernel-by-kernel comparison names the Triton kernel that is wrong, and none in healthy code."""

import re
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from planting import EVERYTHING, line_of
from torch import nn
from torch._inductor import config
from torch._inductor.codegen import wrapper
from torch._inductor.codegen.triton import TritonOverrides
from torch._inductor.codegen.triton_combo_kernel import ComboKernel
from torch._inductor.utils import run_and_get_code

from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import Watch
from torchblame.target.compare import kernels as comparison
from torchblame.target.errors import device as gpu

pytestmark = pytest.mark.hooks
TAPPED = EVERYTHING.watching(Watch.KERNELS)


@pytest.fixture
def tapped(under):
    """Calls a function with the comparison on. Returns the kernels that were judged, and the generated code."""

    def run(function, *inputs):
        (_, code), outcome = under(TAPPED, lambda: run_and_get_code(function, *inputs))
        known = {each.id for each in outcome.of(Kind.LOWERING)}
        assert all(known & set(kernel.lowerings) for kernel in wrong(outcome.kernels) if "triton" in kernel.kernel)
        return outcome.kernels, "\n".join(code)

    return run


@pytest.fixture
def erf_as_tanh():
    with mock.patch.object(TritonOverrides, "erf", staticmethod(lambda x: f"libdevice.tanh({x})")):
        yield


def wrong(kernels):
    return [kernel for kernel in kernels if kernel.wrong]


def blames_only_erf(kernels):
    return [("aten.erf.default" in kernel.ops, kernel.kernel[:7]) for kernel in wrong(kernels)] == [(True, "triton_")]


def layers(x, weight):
    h = (x @ weight).relu()
    h = (h.view(4, 2, 8) @ weight[:8, :8]).erf()
    return (h.reshape(4, 16) @ weight).sin()


def test_a_kernel_that_works_in_place_on_a_view_is_told_from_its_neighbours(tapped, erf_as_tanh, device):
    kernels, code = tapped(torch.compile(layers), torch.randn(4, 16, device=device), torch.randn(16, 16, device=device))
    assert "in_out_ptr0" in code
    assert re.search(r"= reinterpret_tensor\(.*# reuse", code)
    assert (len(kernels), blames_only_erf(kernels)) == (6, True)
    assert line_of(layers, "erf") in [source.line for source in wrong(kernels)[0].sources]


def test_a_kernel_that_only_writes_an_input_is_judged(tapped, erf_as_tanh, device):
    def update(state, other):
        state.copy_(state.erf())
        other.mul_(2)

    kernels, _ = tapped(torch.compile(update), torch.randn(9, device=device), torch.randn(5, 5, device=device))
    assert (len(kernels), blames_only_erf(kernels)) == (2, True)


def test_a_scatter_is_blamed_and_not_the_kernel_that_reads_it(tapped, erf_as_tanh, device):
    def count(x, index):
        return x.new_zeros(4).scatter_add(0, index, x.erf()).cos()

    kernels, _ = tapped(torch.compile(count), torch.randn(12, device=device), torch.arange(12, device=device) % 4)
    assert blames_only_erf(kernels)
    assert "aten.cos.default" not in wrong(kernels)[0].ops


def test_a_part_of_a_concatenation_is_blamed_and_not_the_kernel_that_reads_it(tapped, erf_as_tanh, device):
    def join(x, weight):
        return torch.cat([x @ weight, x.erf()]) @ weight

    with config.patch(max_pointwise_cat_inputs=0, max_complex_pointwise_cat_inputs=0):
        kernels, code = tapped(torch.compile(join), torch.randn(4, 8, device=device), torch.randn(8, 8, device=device))
    assert "# alias" in code
    assert blames_only_erf(kernels)


@contextmanager
def foreach_short_of_blocks():
    generate = ComboKernel.codegen_kernel

    def halved(*args, **kwargs):
        return re.sub(r"xindex < (xnumel\w*)", r"xindex < \1 - 1", generate(*args, **kwargs))

    with mock.patch.object(ComboKernel, "codegen_kernel", halved):
        yield


def adam_step(device):
    parameters = [nn.Parameter(torch.randn(size, device=device)) for size in (40, 7)]
    for each in parameters:
        each.grad = torch.randn_like(each)
    optimizer = torch.optim.Adam(parameters, lr=0.5, foreach=True)
    torch.compile(lambda: optimizer.step())()


def test_foreach_kernels_are_judged_by_the_inputs_that_they_write(tapped, device):
    kernels, _ = tapped(adam_step, device)
    assert any(kernel.kernel.startswith("triton_for_") for kernel in kernels)
    assert not wrong(kernels)
    with foreach_short_of_blocks():
        kernels, _ = tapped(adam_step, device)
    assert wrong(kernels)[0].kernel.startswith("triton_for_")


@triton.jit
def doubling(source, target, count, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    tl.store(target + index, 2 * tl.load(source + index, mask=index < count), mask=index < count)


def partly_doubled(x):
    out = torch.empty_like(x)
    doubling[(1,)](x.sin(), out, 10, BLOCK=16)
    return out[:10].cos()


def test_a_users_kernel_is_judged_on_the_elements_that_it_writes(tapped, device):
    x = torch.randn(12, device=device)
    kernels, _ = tapped(torch.compile(partly_doubled), x)
    assert ([kernel.kernel.startswith("doubling") for kernel in kernels], wrong(kernels)) == ([False, True, False], [])
    source_of = wrapper.user_defined_triton_kernel_transitive_closure_source_code

    def tripling(*args, **kwargs):
        return source_of(*args, **kwargs).replace("2 * tl.load", "3 * tl.load")

    with mock.patch.object(wrapper, source_of.__name__, tripling):
        kernels, _ = tapped(torch.compile(partly_doubled), x)
    assert [kernel.kernel.startswith("doubling") for kernel in wrong(kernels)] == [True]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(10, 16), nn.LayerNorm(16)
        self.mix, self.batch = nn.Linear(16, 16), nn.BatchNorm1d(6)

    def forward(self, tokens):
        h = self.norm(self.table(tokens))
        h = F.dropout((h @ h.mT / 4).softmax(-1), 0.3) @ self.mix(h)
        h = self.batch(F.gelu(h) + torch.randn_like(h))
        return F.cross_entropy(h.flatten(0, 1), tokens.flatten())


@pytest.mark.parametrize("persistent", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_healthy_training_has_no_wrong_kernel(tapped, device, persistent):
    model, tokens = torch.compile(Block().to(device)), torch.randint(10, (3, 6), device=device)
    with config.patch({"triton.persistent_reductions": persistent}):
        kernels, code = tapped(lambda: model(tokens).backward())
    assert "tl.rand" in code
    assert persistent or "for r0_offset" in code
    assert {kernel.direction for kernel in kernels} == {"forward", "backward"}
    assert not wrong(kernels)


@pytest.mark.slow
def test_split_reductions_and_an_online_softmax_are_not_wrong(tapped, device):
    def statistics(x):
        return x.abs().sum(), x.var(), x.softmax(-1)

    choices = torch._inductor.choices.InductorChoices
    with (
        mock.patch.object(
            choices, "reduction_split_factor", staticmethod(lambda _, size, *__, **___: 4 if size > 64 else 1)
        ),
        mock.patch.object(torch._inductor.ir, "is_gpu", lambda _: True),
        config.patch({"triton.persistent_reductions": False}),
    ):
        kernels, code = tapped(torch.compile(statistics), torch.randn(2, 256, device=device))
    assert code.count(".run(") >= 4
    assert kernels
    assert not wrong(kernels)


def in_partitions(x):
    return torch.ops.torchblame_tests.unsafe(x.erf()).sin()


@torch.library.custom_op("torchblame_tests::unsafe", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def unsafe(x: torch.Tensor) -> torch.Tensor:
    return x + 1


unsafe.register_fake(torch.empty_like)


@pytest.fixture
def partitioned(device):
    """Splits the wrapper around the unsafe op. Inductor does that only for CUDA graphs, which a CPU cannot have."""
    if device == "cuda":
        yield {"mode": "reduce-overhead"}
        return
    scheduler = torch._inductor.scheduler.Scheduler
    with mock.patch.object(scheduler, "should_partition", lambda _, node, **__: "unsafe" if node.is_extern() else None):
        yield {}


def test_kernels_in_partitions_are_judged(tapped, erf_as_tanh, partitioned, device):
    compiled, x = torch.compile(in_partitions, **partitioned), torch.randn(9, device=device)
    kernels, code = tapped(lambda: [compiled(x).clone() for _ in range(3)])
    assert "def partition_1(" in code
    assert (len(kernels), blames_only_erf(kernels)) == (3, True)


def test_nothing_is_copied_while_a_cuda_graph_is_recorded(under, device):
    def record_and_run():
        compiled, x = torch.compile(torch.erf), torch.randn(9, device=device)
        with mock.patch.object(gpu, "is_recording", lambda: True), mock.patch.object(comparison, "_copied") as copied:
            compiled(x)
        compiled(x)
        return copied.called

    was_copied, outcome = under(TAPPED, record_and_run)
    assert (was_copied, len(outcome.kernels)) == (False, 1)


def test_the_comparison_leaves_the_random_generators_as_the_call_does(under, device):
    def draw_twice():
        torch.compile(lambda x: F.dropout(x, 0.5).sin())(torch.ones(9, device=device))
        return torch.rand(3, device=device)

    assert torch.equal(under(TAPPED, draw_twice)[0], under(EVERYTHING, draw_twice)[0])


def test_the_comparison_restores_the_accelerators_generator(under):
    module, real = mock.Mock(get_rng_state=lambda _: "before"), torch.get_device_module
    with (
        mock.patch.object(comparison, "accelerators_of", lambda _: frozenset(["gpu"])),
        mock.patch.object(torch, "get_device_module", lambda device=None: module if device == "gpu" else real(device)),
    ):
        under(TAPPED, lambda: torch.compile(torch.erf)(torch.ones(9)))
    module.set_rng_state.assert_called_once_with("before", "gpu")
