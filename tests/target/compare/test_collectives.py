"""Graphs that communicate are compared on each rank alone, against a record of what the other ranks sent."""

import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from torchblame.model.checks.comparison import Judgement, NotCompared
from torchblame.target.compare.reference.collectives import CommunicationError, Simulation
from torchblame.target.compare.reference.exchanges import Exchange, Matching

pytestmark = pytest.mark.hooks

C10D = torch.ops._c10d_functional


def tensor(*numbers):
    return torch.tensor(numbers, dtype=torch.float32)


@pytest.mark.parametrize(
    ("sent", "received", "instead", "answer"),
    [
        ((1, 2), (11, 22), (1, 3), (11, 23)),
        ((1, 2), (1, 2, 7, 8), (1, 3), (1, 3, 7, 9)),
        ((1, 2, 3, 4), (10, 20), (2, 2, 5, 4), (13, 20)),
        ((1, -torch.inf), (5, -torch.inf), (2, -torch.inf), (6, -torch.inf)),
        ((torch.nan, 2), (torch.nan, 5), (1, 2), (1, 5)),
    ],
)
def test_an_answer_moves_with_the_input(sent, received, instead, answer):
    exchange = Exchange("kind", tensor(*sent), tensor(*received))
    torch.testing.assert_close(exchange.answer(tensor(*instead).double()), tensor(*answer).double())


def test_exchanges_are_matched_in_order_unless_another_is_much_nearer():
    first, second, third = (Exchange("kind", tensor(x), tensor(2 * x)) for x in (1, 2, 9))
    matching = Matching([first, second, third])
    assert matching.match("other kind", tensor(1)) is None
    assert [matching.match("kind", tensor(x)) for x in (9, 1.7)] == [third, first]
    assert matching.is_doubtful
    assert [matching.match("kind", tensor(x)) for x in (9, 2, 5)] == [third, second, None]
    assert not matching.is_doubtful


def test_a_collective_that_only_compiled_code_recomputed_is_passed_over():
    forward, recomputed, backward = (Exchange("kind", tensor(x), tensor(2 * x)) for x in (9, 9, 0.2))
    matching = Matching([forward, recomputed, backward])
    assert [matching.match("kind", tensor(x)) for x in (9, 0.1)] == [forward, backward]
    assert not matching.is_doubtful


def test_equal_inputs_with_different_results_leave_a_doubt():
    matching = Matching([Exchange("kind", tensor(0), tensor(x)) for x in (1, 2)])
    assert [matching.match("kind", tensor(0)) for _ in range(2)] == matching.exchanges
    assert matching.is_doubtful


@pytest.fixture
def group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def reducing(group):
    return lambda x: C10D.wait_tensor(C10D.all_reduce(torch.tanh(x), "sum", group.group_name)).cos()


def test_judging_a_fault_issues_no_collective(bench, group):
    before = group._get_sequence_number_for_group()
    bench.compile(reducing(group), {torch.tanh: torch.sin}, aot=True)(torch.randn(8))
    assert 0 < bench.fault.eager_error < 1e-6
    assert group._get_sequence_number_for_group() == before + 1
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("_c10d_functional::all_reduce", "BackendSelect")


def test_a_collective_that_compiled_code_replaced_is_not_compared(bench, group):
    bench.compile(reducing(group), {C10D.all_reduce: lambda x, *_: x.clone()})(torch.randn(8))
    assert bench.tally.skipped == ((NotCompared.COLLECTIVE, 1),)


def test_a_difference_is_undecided_if_compiled_code_communicated_more(bench, group):
    def gathering(x):
        return C10D.wait_tensor(C10D.all_gather_into_tensor(x, 1, group.group_name))

    bench.compile(reducing(group), {torch.tanh: gathering})(torch.randn(8))
    assert (bench.faults, bench.tally.first_undecided.judgement) == ([], Judgement.UNDECIDED)


def test_a_simulation_stops_other_communication_on_its_own_thread_only(group):
    done = []
    other = threading.Thread(target=lambda: done.append(dist.all_reduce(torch.ones(1), async_op=True).wait()))
    with Simulation(None, improvise=True).running():
        other.start()
        other.join()
        assert C10D.all_gather_into_tensor(torch.ones(2), 3, group.group_name).shape == (6,)
        with pytest.raises(CommunicationError):
            dist.all_reduce(torch.ones(1))
    assert done == [True]


def on_two_ranks(runs):
    command = [sys.executable, str(Path(__file__).with_name("two_ranks.py")), json.dumps(runs)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, check=False)
    assert done.returncode == 0, done.stderr
    return zip(runs, json.loads(done.stdout.splitlines()[-1]), strict=True)


def assert_healthy(run, found):
    # Finite differences would move one rank alone.
    obstacles = ["NO_SLOPE"] if run[0] == "dropout" else []
    assert (found["fault"], found["undecided"], found["obstacles"]) == (None, None, obstacles), run
    assert found["compared"][0] == found["compared"][1] >= 2, run


JOBS = ["tensor parallel", "recomputed", "dropout", "sequence parallel", "data parallel", "sharded", "by hand"]


@pytest.mark.slow
def test_healthy_parallel_jobs():
    runs = [(job, dtype, "healthy", "AOT_AUTOGRAD") for job in JOBS for dtype in ("float32", "bfloat16")]
    for run, ranks in on_two_ranks([*runs, ("sequence parallel", "bfloat16", "healthy", "INDUCTOR")]):
        for found in ranks:
            assert_healthy(run, found)


@pytest.mark.slow
def test_a_fault_on_one_rank_is_seen_and_probed_there_alone():
    runs = [(job, "float32", "gradient", "AOT_AUTOGRAD") for job in JOBS]
    runs += [("tensor parallel", "bfloat16", wrong, "AOT_AUTOGRAD") for wrong in ("result", "nan")]
    for run, (faulty, other) in on_two_ranks(runs):
        symptom = "wrong gradient" if run[2] == "gradient" else "wrong result"
        assert (faulty["fault"], faulty["probes"]) == (symptom, [symptom, "1 + 1 right"]), run
        assert other["fault"] is None, run


@pytest.mark.slow
def test_a_call_that_was_never_made_can_be_probed():
    runs = [(job, "float32", "raises", "AOT_AUTOGRAD") for job in ("sequence parallel", "by hand")]
    for run, ranks in on_two_ranks(runs):
        assert [found["probes"] for found in ranks] == [["1 + 1 right"]] * 2, run
