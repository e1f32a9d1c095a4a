"""A `@triton.jit` kernel of the user's: what it writes, its strides and its launch are decisions."""

import pytest
import torch
import triton
import triton.language as tl
from planting import EVERYTHING, agrees, line_of, named
from torch._higher_order_ops import triton_kernel_wrap
from torch._inductor import graph
from torch._inductor.codegen.wrapper import PythonWrapperCodegen

import torchblame
from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import Watch
from torchblame.model.decisions.remedies import declared_write
from torchblame.target.compare.reference.graphs import reads_whole_storage
from torchblame.target.crossref import CheckingBackend
from torchblame.target.decisions.triton import by_hand
from torchblame.target.higher_order.plain import made_plain

pytestmark = pytest.mark.hooks


@triton.jit
def tally(values, halves, total, SIZE: tl.constexpr):
    index = tl.arange(0, SIZE)
    x = tl.load(values + index)
    tl.store(halves + index, x * 0.5)
    tl.atomic_add(total + index % 2, x)


def tallied(x):
    halves, total = torch.empty_like(x), x.new_zeros(2)
    tally[(1,)](x, halves, total, SIZE=16)
    return halves + total.square().sum()


@triton.autotune([triton.Config({"BLOCK": size}) for size in (16, 32)], key=[], restore_value=["values"])
@triton.jit
def add_position(values, scale, count, DTYPE: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(values + index, mask=index < count)
    tl.store(values + index, x + index.to(DTYPE) * scale, mask=index < count)


def positioned(x):
    rows, count = x.sin().t().contiguous(), x.numel()
    add_position[lambda meta: (triton.cdiv(count, meta["BLOCK"]),)](rows, 0.25, count, tl.float32)
    return rows.cos()


@triton.jit
def copy_in_order(source, target, count):
    index = tl.arange(0, 64)
    tl.store(target + index, tl.load(source + index, mask=index < count), mask=index < count)


def flattened(x):
    flat = x.new_empty(x.numel())
    copy_in_order[(1,)](x.sin().t().contiguous(), flat, x.numel())
    return flat


@pytest.fixture
def atomics_overlooked(monkeypatch):
    parse = triton_kernel_wrap.ttir_to_functions

    def without_atomics(module):
        return {
            name: {result: [op for op in ops if op.name != "tt.atomic_rmw"] for result, ops in body.items()}
            for name, body in parse(module).items()
        }

    monkeypatch.setattr(triton_kernel_wrap, "ttir_to_functions", without_atomics)


def test_declaring_the_missed_write_cures_it_and_declaring_another_does_not(under, device, atomics_overlooked):
    check = agrees(tallied, torch.rand(16, device=device))
    assert not under(EVERYTHING.without([declared_write("tally", "halves")]), check)[0]
    assert under(EVERYTHING.without([declared_write("tally", "total")]), check)[0]


def test_a_write_that_is_lost_after_the_analysis_is_found_and_cured_too(under, device, monkeypatch):
    written = triton_kernel_wrap.get_mutated_tensors

    def all_but_total(*args):
        return [name for name in written(*args) if name != "total"]

    monkeypatch.setattr(triton_kernel_wrap, "get_mutated_tensors", all_but_total)
    x = torch.rand(16, device=device)
    with torchblame.crossref() as result:
        tallied(x)
    assert [each.kernel_writes for each in result.mismatches] == [("total",)]
    assert not under(EVERYTHING, agrees(tallied, x))[0]
    assert under(EVERYTHING.without([declared_write("tally", "total")]), agrees(tallied, x))[0]


def test_the_cross_check_names_the_argument_and_both_lines(device, atomics_overlooked):
    with torchblame.crossref() as result:
        tallied(torch.rand(16, device=device))
    (mismatch,) = result.mismatches
    assert (mismatch.op, mismatch.kernel_writes) == ("tally", ("total",))
    assert mismatch.source[0].line == line_of(tallied, "tally[")
    assert mismatch.definition.line == line_of(tally.fn, "def ")


def test_a_kernel_inside_a_custom_op_is_not_the_compilers_concern(device, atomics_overlooked):
    opaque = torch.library.custom_op("torchblame_tests::opaque_tally", mutates_args=(), schema="(Tensor x) -> Tensor")
    hidden = opaque(lambda x: (tallied(x.clone()), x.clone())[1])
    hidden.register_fake(torch.empty_like)
    with torchblame.crossref() as result:
        hidden(torch.rand(16, device=device))
    assert not result.mismatches


def test_a_graph_that_launches_a_kernel_is_copied_with_all_its_storage(device):
    seen = []
    torch.compile(flattened, backend=lambda gm, inputs: seen.append(gm) or gm.forward)(torch.ones(4, 4, device=device))
    assert reads_whole_storage(seen[0])


def test_the_cross_check_can_ignore_a_kernel(device, atomics_overlooked):
    with torchblame.crossref(ignore=["tally"]) as result:
        tallied(torch.rand(16, device=device))
    assert not result.mismatches


def test_writes_that_torch_knows_of_are_no_mismatch_even_if_they_show_in_an_alias(device):
    x = torch.rand(32, device=device)
    with torchblame.crossref() as result:
        tallied(x[:16])
        positioned(x.view(4, 8))
        tally[(1,)](x, x, x.new_zeros(2), SIZE=32)
    assert not result.mismatches


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_kernel_can_be_given_eagers_strides(under, device, monkeypatch, dynamic):
    monkeypatch.setattr(graph, "constrain_to_fake_tensors", lambda args, kwargs, *_, **__: (args, kwargs))
    check = agrees(flattened, torch.randn(6, 8, device=device), dynamic=dynamic)
    is_right, outcome = under(EVERYTHING, check)
    strides, launch = (named(outcome, Kind.TRITON_KERNEL, words) for words in ("strides for source", "launches"))
    assert not is_right
    assert [each.line for each in strides.source[:2]] == [
        line_of(flattened, "copy_in_order["),
        line_of(copy_in_order.fn, "def "),
    ]
    assert under(EVERYTHING.without([strides.id]), check)[0]
    assert not under(EVERYTHING.without([launch.id]), check)[0]


def test_what_a_kernel_writes_to_its_copy_is_copied_back(under, device, monkeypatch):
    monkeypatch.setattr(graph, "constrain_to_fake_tensors", lambda args, kwargs, *_, **__: (args, kwargs))
    check = agrees(positioned, torch.randn(6, 8, device=device))
    is_right, outcome = under(EVERYTHING, check)
    assert not is_right
    assert under(EVERYTHING.without([named(outcome, Kind.TRITON_KERNEL, "strides").id]), check)[0]


@pytest.fixture
def floats_lost(monkeypatch):
    call = PythonWrapperCodegen.generate_kernel_call

    def with_zeros(wrapper, name, args, **kwargs):
        return call(wrapper, name, [0.0 if type(each) is float else each for each in args], **kwargs)

    monkeypatch.setattr(PythonWrapperCodegen, "generate_kernel_call", with_zeros)


def test_a_wrong_launch_is_cured_by_tritons_own_under_an_id_that_outlasts_the_shapes(under, device, floats_lost):
    is_right, outcome = under(EVERYTHING, agrees(positioned, torch.randn(6, 8, device=device)))
    (launch,) = outcome.of(Kind.TRITON_KERNEL)
    assert not is_right
    assert under(EVERYTHING.without([launch.id]), agrees(positioned, torch.randn(5, 9, device=device), dynamic=True))[0]


def test_a_graph_from_the_cache_finds_its_kernel_by_its_source():
    fingerprint = by_hand.noted(tally).split("'")[1]
    assert by_hand.kernel(fingerprint, -1) is tally
    with pytest.raises(RuntimeError, match="has 0 with that source"):
        by_hand.kernel("tally#00000000", -1)


def test_a_float64_run_gives_the_kernel_the_dtype_that_it_was_traced_with(device):
    @triton.jit
    def bits_of(values, widths):
        tl.store(widths, tl.load(values) * values.dtype.element_ty.primitive_bitwidth)

    def function(x):
        widths = torch.full_like(x, 0.1)
        bits_of[(1,)](x, widths)
        return widths

    torch.compiler.reset()
    widened = torch.compile(function, backend=lambda gm, _: lambda x: made_plain(gm)(x.double()), fullgraph=True)
    assert widened(torch.ones(2, device=device)).tolist() == [32, 0.1]


@torch.library.triton_op("torchblame_tests::tallied", mutates_args=())
def tallied_in_an_op(x: torch.Tensor) -> torch.Tensor:
    halves, total = torch.empty_like(x), x.new_zeros(2)
    torch.library.wrap_triton(tally)[(1,)](x, halves, total, SIZE=16)
    return halves + total.square().sum()


@pytest.mark.parametrize("function", [tallied, tallied_in_an_op])
@pytest.mark.parametrize("is_decomposed", [False, True])
def test_a_launch_in_a_graph_is_cross_checked_too(device, atomics_overlooked, function, is_decomposed):
    found = []
    checking = CheckingBackend(found.append)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: function(x), backend=checking if is_decomposed else checking.as_traced)
    compiled(torch.rand(16, device=device))
    assert [(each.op, each.kernel_writes) for each in found] == [("tally", ("total",))]


def test_the_kernel_after_a_wrong_launch_is_not_called_wrong_on_right_inputs(under, device, floats_lost):
    is_right, outcome = under(EVERYTHING.watching(Watch.KERNELS), agrees(positioned, torch.randn(6, 8, device=device)))
    assert not is_right
    assert not [each.kernel for each in outcome.kernels if each.wrong]
