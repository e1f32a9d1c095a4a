"""The comparison beside CUDA graphs: those of `reduce-overhead`, and a capture of the user's."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from cuda_graphs_on_cpu import HOST, managers  # noqa: F401
from torch._dynamo.mutation_guard import GenerationTracker

from torchblame.model.checks.comparison import Check, NotCompared
from torchblame.target.compare.copies.snapshots import Snapshot
from torchblame.target.compare.evidence import Evidence
from torchblame.target.compare.reference import cuda_graphs
from torchblame.target.compare.reference.ambient import Ambient

pytestmark = pytest.mark.hooks
STEPS = [f"{way} {stage}" for stage in ("warmup", "recording", "execution") for way in ("forward", "backward")]


def reduce_overhead(gm, inputs):
    return torch._TorchCompileInductorWrapper("reduce-overhead", None, None)(gm, inputs)


@torch.library.custom_op("cuda_graph_tests::scaled", mutates_args=())
def scaled(x: torch.Tensor) -> torch.Tensor:
    return x * HOST["scale"]


scaled.register_fake(torch.empty_like)


def noisy(x, weight):
    return F.dropout(x * weight)


def test_the_manager_sees_only_the_programs_own_calls(bench, managers):  # noqa: F811
    compiled, weight = bench.compile(noisy, inner=reduce_overhead), torch.nn.Parameter(torch.randn(64))
    for _ in range(3):
        compiled(torch.randn(64), weight).sum().backward()
        assert not managers[0].running_forwards_with_pending_backwards
    assert [manager.log for manager in managers] == [STEPS]
    bench.assert_clean(3, 3)


@pytest.mark.parametrize("draws", [False, True])
def test_host_state_that_a_recording_froze_is_a_fault(bench, managers, monkeypatch, draws):  # noqa: F811
    compiled = bench.compile(lambda x: scaled(F.dropout(x, training=draws)), inner=reduce_overhead)
    for scale in (1.0, 2.0, 3.0):
        monkeypatch.setitem(HOST, "scale", scale)
        compiled(torch.randn(64))
    assert (bench.fault.call, "CUDA graph" in bench.fault.detail) == (3, draws)


def test_a_replay_that_never_drew_like_its_kernels_is_not_blamed(bench, monkeypatch):
    graphs = []

    def drawing_otherwise(gm, inputs):
        graphs.append(gm)
        is_programs = iter([len(graphs) == 1])
        return lambda *args: (torch.rand(next(is_programs, False) * 7), gm(*args))[1]

    monkeypatch.setattr("torchblame.target.compare.call.has_replayed", lambda: True)
    bench.compile(noisy, inner=drawing_otherwise)(torch.randn(64), torch.randn(64))
    assert (bench.faults, [each.check for each in bench.tally.omissions]) == ([], [Check.REPLAYS])


def test_a_run_on_copies_starts_no_step(managers):  # noqa: F811
    torch.compile(noisy, backend=reduce_overhead)(torch.randn(64), torch.randn(64))
    before = GenerationTracker.generation, managers[0].get_curr_generation()
    with Ambient.now(frozenset()).again():
        torch.compile(torch.sin, backend="eager")(torch.ones(1))
        torch.compiler.cudagraph_mark_step_begin()
    assert (GenerationTracker.generation, managers[0].get_curr_generation()) == before


def test_an_output_of_a_cuda_graph_is_copied_and_not_kept_alive(bench, managers, monkeypatch):  # noqa: F811
    program = torch.compile(noisy, backend=reduce_overhead)
    program(torch.randn(64), torch.randn(64))
    x, weight = torch.randn(3 << 20), torch.ones((), requires_grad=True)
    address, alive = x.untyped_storage()._cdata, torch.multiprocessing.reductions.StorageWeakRef(x.untyped_storage())
    monkeypatch.setattr(managers[0], "live_cudagraph_pool_storages_in_curr_execution", lambda: [address])
    result = bench.compile(lambda x, weight: x + weight)(x, weight)
    del x
    assert alive.expired()
    result.sum().backward()
    bench.assert_clean(1, 1)


@pytest.mark.parametrize(("backend", "calls"), [(reduce_overhead, 3), ("eager", 1)])
def test_a_call_is_repeated_until_it_is_replayed_in_trees_of_its_own(managers, backend, calls):  # noqa: F811
    x, weight = torch.randn(64), torch.nn.Parameter(torch.randn(64))
    program = torch.compile(noisy, backend=reduce_overhead)
    program(x, weight)
    evidence = Evidence(None, 1, Snapshot([x, weight], whole_storage=False), Ambient.now(frozenset()), None)
    probe, seen = torch.compile(lambda x, weight: noisy(x, weight), backend=backend), []

    def call(tensors, leaves):
        seen.append(tensors[0].clone())
        probe(tensors[0], torch.nn.Parameter(tensors[1])).sum().backward()
        tensors[0].zero_()

    evidence.repeat(call)
    assert [torch.equal(each, x) for each in seen] == [True] * calls
    assert [manager.log for manager in managers] == [STEPS[:1], STEPS][: 2 if calls > 1 else 1]
    assert cuda_graphs._managers() == managers[:1]


@contextlib.contextmanager
def capturing():
    """A mock capture, in which copying a tensor or running eager code fails the test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda_graphs, "torch", pretend := type("Torch", (), {"cuda": type("Cuda", (), {})}))
        pretend.cuda.is_initialized = pretend.cuda.is_current_stream_capturing = lambda: True
        patch.setattr(Snapshot, "__init__", lambda *_, **__: pytest.fail("copied during a capture"))
        patch.setattr(Ambient, "now", lambda *_: pytest.fail("read a generator during a capture"))
        yield


@pytest.mark.parametrize("warm_ups", [0, 1])
def test_nothing_is_compared_during_a_capture_and_that_is_said(bench, warm_ups):
    compiled, x = bench.compile(noisy), torch.randn(8)
    compiled = bench.checker.callable(noisy, bench.checker.sampled(noisy, compiled, "noisy"), "whole")
    for _ in range(warm_ups):
        compiled(x, x)
    with capturing():
        compiled(x, x)
    tally = bench.tally
    assert tally.skipped == ((NotCompared.CAPTURING, 2),)
    assert [each.forbids_healthy for each in tally.omissions] == [not warm_ups] * 2
    assert "1 call during the capture of a CUDA graph, whose replays cannot be" in str(tally.omissions[0])
    assert "capture of a CUDA graph" in tally.originals[0].reason


def test_a_backward_that_is_captured_is_not_compared(bench):
    loss = bench.compile(lambda x: x.sin().sum(), aot=True)(torch.randn(8, requires_grad=True))
    with capturing():
        loss.backward()
    assert bench.tally.backward_skipped == ((NotCompared.CAPTURING, 1),)


@pytest.mark.gpu
def test_on_a_gpu_each_direction_is_recorded_once(bench):
    from torch._inductor.cudagraph_trees import get_manager

    compiled, weight = bench.compile(noisy, inner=reduce_overhead), torch.nn.Parameter(torch.randn(64, device="cuda"))
    for _ in range(5):
        compiled(torch.randn(64, device="cuda"), weight).sum().backward()
        weight.grad = None
    assert get_manager(0).new_graph_id().id == 2
    bench.assert_clean(5, 5)


@pytest.mark.gpu
def test_on_a_gpu_the_users_capture_replays(bench):
    compiled, x, graph = bench.compile(lambda x: x.sin()), torch.zeros(8, device="cuda"), torch.cuda.CUDAGraph()
    compiled(x)
    with torch.cuda.graph(graph):
        result = compiled(x)
    x.fill_(1)
    graph.replay()
    assert torch.equal(result, x.sin())
    assert (bench.tally.compared, bench.tally.skipped) == (1, ((NotCompared.CAPTURING, 1),))


@pytest.mark.gpu
def test_on_a_gpu_a_result_that_is_still_on_its_way_to_the_host_is_no_fault(bench):
    x = torch.randn(4096, 4096, device="cuda")
    bench.compile(lambda x: (x @ x).to("cpu", non_blocking=True))(x)
    bench.assert_clean()
