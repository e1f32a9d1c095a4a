"""Large inputs are borrowed and not copied, which loses no fault and causes no false one."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from torchblame.model.checks.comparison import NotCompared
from torchblame.target.compare.copies import blocks, chunks, snapshots
from torchblame.target.compare.copies.snapshots import Snapshot
from torchblame.target.compare.copies.widening import Widened
from torchblame.target.compare.judging import values
from torchblame.target.compare.judging.distance import gap
from torchblame.target.origins import Graph

pytestmark = pytest.mark.hooks

SIZE = 128


@pytest.fixture(autouse=True)
def small_is_large(monkeypatch):
    """A weight of SIZE by SIZE counts as large, and takes several chunks."""
    monkeypatch.setattr(snapshots, "_LARGE_CALL", 0)
    monkeypatch.setattr(chunks, "CHUNK", 5000)


@pytest.fixture
def copied(monkeypatch):
    """The sizes of the copies of weights that have been made."""
    sizes, allocate_bytes = [], blocks.allocate_bytes

    def counting(size, device, **options):
        sizes.extend([size] * (size >= 4 * SIZE * SIZE))
        return allocate_bytes(size, device, **options)

    monkeypatch.setattr(blocks, "allocate_bytes", counting)
    return sizes


def layer(x, w):
    return torch.tanh(x @ w)


def steep_tanh(x):
    y = x.tanh()
    return y + 0.1 * (y - y.detach())


def arguments():
    return torch.randn(4, SIZE, requires_grad=True), (torch.randn(SIZE, SIZE) / 16).requires_grad_()


@pytest.mark.parametrize("aot", [False, True])
def test_a_late_fault_is_judged_without_a_copy_of_the_weights(bench, copied, aot):
    x, w = arguments()
    compiled = bench.compile(layer, {torch.tanh: steep_tanh}, aot=aot)
    compiled(x, w)
    copied.clear()
    before = w.detach().clone()
    compiled(x, w).sum().backward()
    assert bench.fault.compiled_error == pytest.approx(0.1, rel=0.01)
    assert 0 < bench.fault.eager_error < 1e-5
    assert copied == []
    assert torch.equal(w, before)


def test_only_the_rows_that_are_looked_up_are_widened(bench):
    made = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if Widened in types:
                return NotImplemented
            result = op(*args, **kwargs or {})
            made.extend([result.numel()] if getattr(result, "dtype", None) is torch.float64 else [])
            return result

    graph = torch.fx.symbolic_trace(lambda rows, table: (F.embedding(rows, table),))
    args = [torch.tensor([1, 5]), torch.randn(SIZE, SIZE)]
    checked = bench.checker.backend(lambda gm, _: lambda rows, table: (table[rows + 1],), "look up")(graph, args)
    with Sizes():
        checked(*args)
    assert (bench.fault.eager_error, max(made)) == (0, 2 * SIZE)


@torch.library.custom_op("comparison::scale_quietly", mutates_args=())
def scale_quietly(w: torch.Tensor) -> torch.Tensor:
    if w.numpy()[0, 0] > 0:
        w.numpy()[1:] *= 2
    return w.sum()


scale_quietly.register_fake(lambda w: w.sum())


@pytest.mark.parametrize(
    "write",
    [lambda w: w.add_(w[0, 0].clone()), lambda w: w.data[1:].mul_(1 + w[0, 0]), lambda w: scale_quietly(w)],
    ids=["in place", "through data", "in a custom op"],
)
def test_an_input_is_written_once_although_the_first_call_leaves_it_as_it_was(bench, write):
    w = torch.randn(SIZE, SIZE)
    w[0, 0] = 0
    compiled, expected = bench.compile(lambda w: write(w).sum()), w.clone()
    for function, tensor in ((compiled, w), (write, expected)):
        function(tensor)
        tensor[0, 0] = 1
        function(tensor)
    assert torch.equal(w, expected)
    bench.assert_clean(compared=2)


@pytest.mark.parametrize("call", [1, 2])
def test_a_write_to_a_borrowed_input_is_a_fault(bench, call):
    def scribbling(gm, example_inputs):
        def run(x, w):
            result = gm(x, w)
            w.data[77, 3] += bench.checker.calls("layer") == call
            return result

        return run

    x, w = arguments()
    compiled = bench.compile(layer, inner=scribbling)
    compiled(x, w), compiled(x, w)
    assert (str(bench.fault.value), bench.fault.call) == ("mutated input w", call)


def test_the_evidence_of_a_first_call_undoes_its_write(bench):
    def scribbling(gm, example_inputs):
        return lambda x, w: (gm(x, w), w.data.zero_())[0]

    x, w = arguments()
    before = w.detach().clone()
    torch.compile(layer, backend=bench.checker.backend(scribbling, "layer", Graph("layer", "layer", ())))(x, w)
    bench.checker.evidence.snapshot.restore([x, w])
    assert torch.equal(w, before)


@pytest.mark.parametrize(
    "change",
    [lambda w: w.data.mul_(2), lambda w: setattr(w, "data", w.data * 2)],
    ids=["written", "replaced"],
)
def test_a_weight_that_the_program_changes_before_the_backward(bench, change):
    x, w = arguments()
    compiled = bench.compile(layer)
    for _ in range(2):
        loss = compiled(x, w).sum()
        change(w)
        loss.backward()
    assert (bench.faults, bench.tally.backward_skipped) == ([], ((NotCompared.CHANGED, 2),))


@pytest.mark.parametrize("aot", [False, True])
@pytest.mark.parametrize("faulty", [False, True])
@pytest.mark.parametrize("habit", ["steps", "frees"])
def test_a_weight_that_changes_during_the_backward(bench, aot, faulty, habit):
    x, w = arguments()
    kept, storage = w.detach().clone(), w.untyped_storage()
    w.register_post_accumulate_grad_hook(
        lambda w: (w.data.mul_(0.5) if habit == "steps" else storage.resize_(0), None)[1]
    )
    compiled = bench.compile(layer, {torch.tanh: steep_tanh} if faulty else {}, aot=aot)
    w.grad = torch.zeros_like(w)
    for _ in range(2):
        storage.resize_(kept.nbytes)
        w.data.copy_(kept)
        loss = compiled(x, w).sum()
        storage.resize_(0).resize_(kept.nbytes)
        w.data.copy_(kept)
        loss.backward()
    storage.resize_(kept.nbytes)
    assert (len(bench.faults), bench.tally.undecided) == (faulty, 0)
    assert bench.tally.backward_compared >= 1


def test_a_jagged_view_of_a_borrowed_input_has_a_float64_reference(bench):
    def build(values, offsets):
        return torch.tanh(torch.nested.nested_tensor_from_jagged(values, offsets))

    bench.compile(build, {torch.tanh: torch.sin}, aot=True)(torch.randn(SIZE, SIZE), torch.tensor([0, 2, SIZE]))
    assert 0 < bench.fault.eager_error < 1e-6


def test_judging_stops_at_the_first_faulty_batch(bench, monkeypatch):
    batches, judge = [], values.judge
    monkeypatch.setattr(values, "_FIRST_BATCH", 4 * SIZE * SIZE)
    monkeypatch.setattr(values, "judge", lambda batch, *rest: batches.append(len(batch)) or judge(batch, *rest))
    x, weights = torch.randn(4, SIZE), [arguments()[1] for _ in range(3)]
    compiled = bench.compile(lambda x, a, b, c: torch.tanh(x @ a @ b @ c), {torch.tanh: steep_tanh}, aot=True)
    compiled(x, *weights).sum().backward()
    assert (str(bench.fault.value), batches) == ("gradient of a", [1])


@pytest.mark.parametrize("lend", [False, True])
@pytest.mark.parametrize("wide", [False, True])
def test_slices_of_a_data_set_cost_their_own_size(wide, lend):
    data = torch.randn(1_000_000)
    slices = [data[900_003:904_003], data[500_000:520_000]]
    snapshot = Snapshot(slices, whole_storage=False, read_only={0, 1})
    for source in (snapshot, snapshot.private()):
        for copy, view in zip(source.copies(wide=wide, lend=lend)[0], slices, strict=True):
            assert torch.equal(copy, view.to(copy.dtype))
            assert copy.storage_offset() % 16 == view.storage_offset() % 16
            assert lend or copy.untyped_storage().nbytes() <= copy.nbytes + 1024


def test_views_that_are_written_to_keep_their_offsets():
    data = torch.randn(100_000)
    copies, _ = Snapshot([data[90_000:], data[80_000:80_010]], whole_storage=False, read_only={1}).copies()
    assert [copy.storage_offset() for copy in copies] == [90_000, 80_000]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    "change",
    [torch.neg, lambda w: w.roll(8), lambda w: w.flip(0), lambda w: w.index_fill(0, torch.tensor(SIZE - 1), 0)],
)
def test_a_fingerprint_sees_a_change(dtype, change):
    w = torch.randn(SIZE + 1, 2 * SIZE + 1, dtype=dtype)[1:]
    snapshot = Snapshot([w], whole_storage=False, read_only={0})
    assert snapshot.changed() == []
    w.copy_(change(w))
    assert snapshot.changed() == [0]


@pytest.mark.parametrize("oddity", [1.0, -1e9, torch.inf, torch.nan])
def test_chunks_give_the_figures_of_the_whole(monkeypatch, oddity):
    expected = torch.randn(3, 7000, 2).transpose(0, 1)
    actual = expected + torch.randn(7000, 3, 2) / 100
    actual[6999, 2] = expected[6999, 2] = oddity
    in_chunks = gap(actual, expected)
    monkeypatch.setattr(chunks, "CHUNK", actual.numel())
    assert vars(in_chunks) == pytest.approx(vars(gap(actual, expected)), rel=1e-5)
    assert in_chunks.relative == pytest.approx(0.01, rel=0.3)
