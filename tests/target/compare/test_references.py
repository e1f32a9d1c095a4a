"""A reference where float64 is not simply to be had: for fused attention with dropout, and when memory runs out."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only

from torchblame.model.checks.comparison import Judgement
from torchblame.target.compare.judging import judge
from torchblame.target.compare.trials import attention, economies
from torchblame.target.compare.trials.float64 import Float64

pytestmark = pytest.mark.hooks
aten, RATE = torch.ops.aten, 0.25
KERNELS = {"flash": (), "efficient": (None, True), "cudnn": (None, True)}


def formula(query, key, value, seed, causal):
    scores = query.float() @ key.float().mT / query.shape[-1] ** 0.5
    scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool() & causal, -torch.inf)
    kept = torch.rand(scores.shape, generator=torch.Generator().manual_seed(seed)) > RATE
    return scores.softmax(-1) * kept / (1 - RATE), scores.softmax(-1)


@pytest.fixture(params=KERNELS)
def attend(request):
    """Attention as on CUDA: torch's own ops, derivatives and forms of results, with mocks for the kernels."""
    name = f"_scaled_dot_product_{request.param}_attention"
    op = getattr(aten, name).default

    def named(function, args):
        return dict(zip((each.name for each in function._schema.arguments), args, strict=False))

    def forward(*args):
        given, seed = named(op, args), int(torch.randint(97, ()))
        forms = op(*tree_map_only(torch.Tensor, lambda x: x.to("meta"), args))
        results = tree_map_only(torch.Tensor, lambda x: torch.full(x.shape, seed, dtype=x.dtype), list(forms))
        weights, _ = formula(*args[:3], seed, given.get("is_causal", False))
        return (weights @ args[2].float()).to(args[0].dtype), *results[1:]

    def backward(*args):
        given = named(getattr(aten, f"{name}_backward").default, args)
        gradient, query, key, value = (each.float() for each in args[:4])
        seed = int(given["philox_seed"].flatten()[0])
        weights, plain = formula(query, key, value, seed, given.get("is_causal", False))
        moved = weights * (gradient @ value.mT)
        scores = (moved - plain * moved.sum(-1, keepdim=True)) / query.shape[-1] ** 0.5
        found = [each.to(args[0].dtype) for each in (scores @ key, scores.mT @ query, weights.mT @ gradient)]
        return (*found, None) if request.param == "efficient" else tuple(found)

    def choosing(query, key, value):
        if query.dtype is torch.float64 or not torch.backends.cuda.flash_sdp_enabled():
            return F.scaled_dot_product_attention(query, key, value, dropout_p=RATE, is_causal=True)
        return op(query, key, value, *KERNELS[request.param], RATE, True)[0]

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, forward, "CPU")
        library.impl(f"{name}_backward", backward, "CPU")
        yield choosing


def call_directly(bench, eager, compiled, *inputs):
    graph = torch.fx.Graph()
    graph.output((graph.call_function(eager, tuple(graph.placeholder(f"x{i}") for i in range(len(inputs)))),))
    backend = bench.checker.backend(lambda gm, _: lambda *args: (compiled(*args),), "model")
    return backend(torch.fx.GraphModule({}, graph), list(inputs))(*inputs)[0]


def heads(dtype=torch.bfloat16, device="cpu"):
    return [torch.randn(2, 2, 20, 8, dtype=dtype, device=device, requires_grad=True) for _ in range(3)]


@pytest.mark.parametrize("wrong", ["result", "gradient", None])
def test_a_fine_difference_beside_fused_dropout_is_decided(bench_with, attend, wrong):
    def compiled(query, key, value):
        result = attend(query, key, value)
        if wrong == "gradient":
            result.register_hook(lambda gradient: gradient * 1.06)
        return result * 1.06 if wrong == "result" else result * 3 / 3

    bench = bench_with(strict=True)
    call_directly(bench, attend, compiled, *heads()).sum().backward()
    found = bench.fault if wrong else bench.tally.worst_rounding
    assert (found.judgement, bench.tally.undecided) == (Judgement.FAULT if wrong else Judgement.ROUNDING, 0)
    if wrong:
        assert (found.symptom, found.eager_error < 0.01 < found.compiled_error) == (f"wrong {wrong}", True)


def test_dropout_before_and_after_fused_attention_keeps_its_own_masks(bench, attend):
    def model(query, key, value):
        return F.dropout(attend(torch.native_dropout(query, 0.5, True)[0], key, value))

    call_directly(bench, model, lambda *inputs: model(*inputs) * 1.2, *heads())
    assert bench.fault.eager_error < 0.01


def test_the_reference_takes_the_formula_whatever_the_graph_asks_for():
    with attention.by_formula(), sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        assert (torch.backends.cuda.math_sdp_enabled(), torch.backends.cuda.flash_sdp_enabled()) == (True, False)
    assert (torch.backends.cuda.math_sdp_enabled(), torch.backends.cuda.flash_sdp_enabled()) == (True, True)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_on_a_gpu_fused_dropout_has_a_reference(bench, kernel):
    def model(*inputs):
        with sdpa_kernel(getattr(SDPBackend, kernel)):
            return F.scaled_dot_product_attention(*inputs, dropout_p=RATE, is_causal=True)

    inputs = torch.randn(3, 2, 4, 256, 64, dtype=torch.bfloat16, device="cuda")
    call_directly(bench, model, lambda *inputs: model(*inputs) * 1.06, *inputs)
    assert bench.fault.eager_error < 0.01


@pytest.fixture
def short_of_memory(monkeypatch):
    """Float64 does not fit where the program runs. Gives the economies under which ops have run."""
    used, run = set(), Float64.run

    def limited(mode, *call):
        if mode.recording.economy is economies.NONE:
            raise torch.OutOfMemoryError("CUDA out of memory")
        used.add(mode.recording.economy)
        return run(mode, *call)

    monkeypatch.setattr(Float64, "run", limited)
    return used


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setattr(judge, "economies", lambda narrow, **_: economies.economies(narrow=narrow, accelerated=True))
    return request.param


def layer(x, weight):
    return F.dropout(x @ weight).relu() + torch.ones(1, device=x.device, dtype=x.dtype)


@pytest.mark.parametrize("wrong", ["result", "gradient"])
@pytest.mark.parametrize(
    ("dtype", "factor", "economy"),
    [(torch.bfloat16, 1.06, economies.FLOAT32), (torch.float32, 1 + 4e-6, economies.ON_CPU)],
)
def test_a_fine_fault_is_decided_without_memory_for_float64(
    bench, short_of_memory, device, dtype, factor, economy, wrong
):
    def compiled(x, weight):
        result = layer(x, weight)
        result.register_hook(lambda gradient: gradient * factor)
        return result * (factor if wrong == "result" else 1)

    inputs = [torch.randn(32, 32, dtype=dtype, device=device, requires_grad=True) for _ in range(2)]
    call_directly(bench, layer, compiled, *inputs).square().sum().backward()
    assert (bench.fault.symptom, short_of_memory) == (f"wrong {wrong}", {economy})
    assert ("float64" in str(bench.fault)) == (economy is economies.ON_CPU)


def test_large_inputs_are_widened_to_float32_op_by_op(bench, short_of_memory):
    table, rows = torch.randn(1 << 16, 128, dtype=torch.bfloat16), torch.arange(64)

    def model(table, rows):
        return (table[rows] @ table[:128].t()).tanh().sum(0)

    call_directly(bench, model, lambda *inputs: model(*inputs) * 1.1, table, rows)
    assert (len(bench.faults), short_of_memory) == (1, {economies.FLOAT32})


@pytest.mark.parametrize("model", [lambda x, half: (x * 1.1).sin(), lambda x, half: (x * 1.1).relu() + half.sin()])
def test_float32_is_no_reference_for_what_eager_does_in_float32(bench, short_of_memory, device, model):
    inputs = torch.randn(64, device=device), torch.randn(64, dtype=torch.bfloat16, device=device)
    call_directly(bench, model, lambda *inputs: model(*inputs) * 1.1, *inputs)
    assert (bench.fault.eager_error is None, short_of_memory) == (False, {economies.FLOAT32, economies.ON_CPU})


def test_the_host_is_not_run_out_of_memory(bench, short_of_memory, device, monkeypatch):
    monkeypatch.setattr(economies, "_RESERVE", 1 << 60)
    call_directly(bench, layer, lambda *inputs: layer(*inputs) * 1.3, *torch.randn(2, 32, 32, device=device))
    assert (bench.fault.eager_error, short_of_memory) == (None, set())


def test_a_few_flips_stay_undecided_when_the_last_way_fails_before_it_meets_them(
    bench, short_of_memory, device, monkeypatch
):
    def compiled(x):
        return (x.sin() > 0).float().index_fill(0, torch.tensor([3], device=x.device), 9)

    monkeypatch.setattr(economies, "_RESERVE", 1 << 60)
    call_directly(bench, lambda x: (x.sin() > 0).float(), compiled, torch.randn(64, device=device))
    assert bench.faults == []
    assert "no float64 reference: CUDA out of memory" in bench.tally.first_undecided.detail


@pytest.mark.parametrize("factor", [1.06, None])
def test_float32_is_a_reference_under_autocast(bench_with, short_of_memory, factor):
    def compiled(x, weight):
        return layer(x, weight) * factor if factor else layer(x * 3, weight / 3)

    bench = bench_with(strict=True)
    with torch.autocast("cpu"):
        call_directly(bench, layer, compiled, *torch.randn(2, 32, 32))
    found = bench.fault if factor else bench.tally.worst_rounding
    assert found.judgement is (Judgement.FAULT if factor else Judgement.ROUNDING)
    assert short_of_memory == {economies.FLOAT32}
