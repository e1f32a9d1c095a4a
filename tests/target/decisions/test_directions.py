"""A switch for one direction leaves the other's CUDA graphs in a state that torch could have made itself."""

import pytest
import torch
from cuda_graphs_on_cpu import managers  # noqa: F401
from planting import NO_KERNELS
from torch._inductor.cudagraph_trees import get_manager

from torchblame.model.decisions.kinds import Kind


def train(device):
    compiled = torch.compile(lambda x: x.sin(), mode="reduce-overhead")
    x = torch.nn.Parameter(torch.randn(4, device=device))
    for _ in range(3):
        x.grad = None
        compiled(x).sum().backward()
    assert torch.allclose(x.grad, x.cos())


def without(under, kind, direction, function):
    (decision,) = (each for each in under(NO_KERNELS, function)[1].of(kind) if direction in each.id)
    return under(NO_KERNELS.without([decision.id]), function)[0]


@pytest.mark.parametrize("kind", [Kind.CUDAGRAPHS, Kind.DIRECTION])
@pytest.mark.parametrize(("direction", "left"), [("forward", set()), ("backward", {("forward", False)})])
def test_what_is_left_of_the_cuda_graphs(under, managers, kind, direction, left):  # noqa: F811
    def seen():
        managers.clear()
        train("cpu")
        return {(line.split()[0], m.running_forwards_with_pending_backwards) for m in managers for line in m.log}

    assert {way for way, _ in under(NO_KERNELS, seen)[0]} == {"forward", "backward"}
    assert without(under, kind, direction, seen) == left


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [Kind.CUDAGRAPHS, Kind.DIRECTION])
@pytest.mark.parametrize(("direction", "recordings"), [("forward", 0), ("backward", 1)])
def test_on_a_gpu(under, kind, direction, recordings):
    def recorded():
        manager = get_manager(0)
        train("cuda")
        return manager.new_graph_id().id, manager.running_forwards_with_pending_backwards

    assert without(under, kind, direction, recorded) == (recordings, False)
