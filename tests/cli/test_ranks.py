"""Jobs of several processes: real gloo ranks on loopback, and what is made of their endings."""

import os
import socket
import sys

import pytest
from command_line import diagnosis_in, is_gone, torchblame, write

from torchblame.driver.run.endings import KILLED, Process, ending_of
from torchblame.driver.run.processes.supervision import Exit
from torchblame.model.failure import Ending, Failure
from torchblame.model.protocol import events

DDP = """
    import torch, torch.distributed as dist
    from torch._inductor.lowering import lowerings

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = torch.nn.Linear(600, 600), torch.nn.Linear(600, 600)

        def forward(self, x):
            x = self.a(x)
            return self.b(x).tanh()  # guilty

    dist.init_process_group("gloo")
    if dist.get_rank() == 1:
        lowerings[torch.ops.aten.tanh.default] = lowerings[torch.ops.aten.sin.default]
    model = torch.compile(torch.nn.parallel.DistributedDataParallel(Model(), bucket_cap_mb=1))
    for batch in torch.utils.data.DataLoader(torch.randn(4, 600), batch_size=2, num_workers=1):
        model(batch).sum().backward()
    dist.destroy_process_group()
"""
HANGING = """
    import os, time, torch, torch.distributed as dist

    dist.init_process_group("gloo")
    os.mkdir(f"ranks/{os.getpid()}")
    torch.compile(torch.sin, backend="eager")(torch.ones(1))
    if dist.get_rank() == 1:
        time.sleep(3600)
    dist.barrier()
"""
SPAWNED = """
    import os, torch, torch.distributed as dist
    from torch._inductor.decomposition import decompositions

    decompositions[torch.ops.aten.neg.default] = lambda x: x.no_such_method()

    def train(rank):
        dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{os.environ['PORT']}", rank=rank, world_size=2)
        torch.compile(lambda x: x.neg() if rank else x.t())(torch.ones(2, 2))
        dist.barrier()

    if __name__ == "__main__":
        torch.multiprocessing.spawn(train, nprocs=2)
"""
LOADING = """
    import sys, torch
    from torch._inductor.lowering import lowerings

    lowerings[torch.ops.aten.neg.default] = lowerings[torch.ops.aten.abs.default]

    if __name__ == "__main__":
        model = torch.compile(lambda x: x.exp().neg())
        for batch in torch.utils.data.DataLoader(torch.ones(2, 8), num_workers=1, multiprocessing_context=sys.argv[1]):
            assert (model(batch) < 0).all()
"""


@pytest.fixture
def port(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv("PORT", str(number := server.getsockname()[1]))
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
        return number


def torchrun(port, script):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--master-port", port]
    return ["--", *launcher, "--nproc-per-node", 2, script]


@pytest.mark.usefixtures("used_before")
def test_a_fault_on_one_rank_of_a_ddp_job_with_loader_workers(folder, port):
    write(folder / "train.py", DDP)
    result = torchblame("run", "--culprit-only", *torchrun(port, "train.py"), cwd=folder)
    diagnosis = diagnosis_in(folder)
    assert diagnosis["verdict"] == "fault", result.stdout
    culprit = diagnosis["culprits"][0]
    assert (culprit["name"], culprit["source"][0]["text"]) == ("aten.tanh.default", "return self.b(x).tanh()  # guilty")
    assert "on rank 1, in call" in result.stdout
    assert (diagnosis["replay"]["held"], diagnosis["starts"]) == (True, 1)
    steps = (folder / "torchblame-out" / "capture" / "capture.json").read_text().count('"op": "linear"')
    assert steps == 1, "DDP split the graph, and only the guilty bucket was captured"


@pytest.mark.slow
def test_a_rank_that_hangs_is_named_and_all_are_ended(folder, port):
    write(folder / "train.py", HANGING)
    (folder / "ranks").mkdir()
    result = torchblame("decisions", "--timeout", 60, *torchrun(port, "train.py"), cwd=folder)
    assert "on rank 1, no end after 60 s" in result.stderr
    assert [is_gone(int(pid)) for pid in os.listdir(folder / "ranks")] == [True, True]


@pytest.mark.slow
def test_an_exception_in_a_spawned_rank(folder, port):
    write(folder / "train.py", SPAWNED)
    assert "on rank 1, AttributeError while compiling" in torchblame("decisions", "train.py", cwd=folder).stderr


@pytest.mark.slow
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_loader_workers_in_every_probe(folder, context):
    write(folder / "train.py", LOADING)
    torchblame("run", "--culprit-only", "--no-compare", "train.py", context, cwd=folder)
    assert (diagnosis_in(folder)["culprits"][0]["name"], diagnosis_in(folder)["notes"]) == ("aten.neg.default", [])


OWN = Failure(Ending.EXCEPTION, "AssertionError")
LOST_PEER = events.Raised(Failure(Ending.EXCEPTION, "RuntimeError"), at=1, secondhand=True)
LAUNCHER = events.Raised(Failure(Ending.EXCEPTION, "ChildFailedError"), at=3, secondhand=True)


def ending(first, second, statuses=(), end=None):
    launcher = Process([LAUNCHER, *(events.RankEnded(*pair) for pair in enumerate(statuses))])
    ranks = [Process([events.Ranked(rank), *own]) for rank, own in enumerate((first, second))]
    found = ending_of([launcher, *ranks], end or Exit(1))
    return str(found) if found else None


@pytest.mark.parametrize(
    ("first", "second", "statuses", "expected"),
    [
        ([LOST_PEER], [events.Raised(OWN, at=2)], (1, 1), "on rank 1, AssertionError"),
        ([LOST_PEER], [events.Compiling(True)], (1, -11), "on rank 1, killed by SIGSEGV while compiling"),
        ([], [], (-15, 3), "on rank 1, exit status 3"),
        ([LOST_PEER], [], (1, -9), KILLED),
        ([LOST_PEER], [], (1, 125), "the script exited with status 125, which means 'cannot test'"),
        ([events.Sufficed()], [LOST_PEER], (0, 1), None),
        ([events.Sufficed()], [events.Raised(OWN, at=2)], (0, 1), "on rank 1, AssertionError"),
        ([LOST_PEER], [LOST_PEER], (1, 1), "on rank 0, RuntimeError"),
    ],
)
def test_the_first_hand_failure_is_the_jobs(first, second, statuses, expected):
    assert ending(first, second, statuses) == expected


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([events.Waiting()], [], "on rank 1, no end after 9 s"),
        ([events.Compiling(True)], [], "on rank 0, no end after 9 s while compiling"),
        ([events.Waiting()], [events.Waiting()], "no end after 9 s"),
    ],
)
def test_a_hang_is_of_the_rank_that_the_others_wait_for(first, second, expected):
    assert ending(first, second, end=Exit(None, timed_out=True, limit=9)) == expected
