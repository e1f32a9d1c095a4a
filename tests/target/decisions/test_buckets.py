"""DDP splits a graph into buckets, and names the nodes of each anew."""

import pytest
import torch
from planting import EVERYTHING, line_of
from torch.testing._internal.distributed.fake_pg import FakeStore

import torchblame
from torchblame.model.decisions.kinds import Kind
from torchblame.model.trace import load


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (torch.nn.Linear(600, 600) for _ in range(3))

    def forward(self, x):
        x = self.a(x).sin()
        x = self.b(x).cos()
        return self.c(x).tanh()


LINES = [line_of(Model.forward, f"self.{name}(x)") for name in "abc"]


@pytest.fixture
def step():
    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    model = torch.nn.parallel.DistributedDataParallel(Model(), bucket_cap_mb=1)
    torch.compiler.reset()
    yield lambda: torch.compile(model, backend="aot_eager")(torch.rand(2, 600))
    torch.distributed.destroy_process_group()


def test_decisions_have_the_lines_of_their_own_bucket(under, step):
    _, outcome = under(EVERYTHING, step)
    assert len(outcome.of(Kind.GRAPH)) == 3
    assert [op.source[0].line for op in outcome.of(Kind.OP) if op.name == "linear"] == LINES


def test_so_do_the_ops_of_a_trace(step, tmp_path):
    with torchblame.trace(tmp_path):
        step()
    forwards = [graph.parts[0].aot for graph in load((tmp_path / "trace.json").read_bytes()).graphs if graph.parts]
    assert [aot.places[op.place][0].line for aot in forwards for op in aot.ops if "addmm" in op.target] == LINES
