"""A probe of a held call that uses CUDA graphs."""

import pytest
import torch
from cuda_graphs_on_cpu import managers  # noqa: F401
from in_process import places  # noqa: F401
from planting import NO_KERNELS

from torchblame.model.checks.comparison import Checking
from torchblame.model.decisions.plan import Watch
from torchblame.model.protocol.events import Compared
from torchblame.model.protocol.held import HeldPart, HeldProbe
from torchblame.model.protocol.spec import ProbeSpec
from torchblame.target.compare import EagerChecker
from torchblame.target.compare.reference.graphs import copy_graph
from torchblame.target.decisions.hooks import in_force
from torchblame.target.hosts.held.probing import HeldGraph, probe_graph
from torchblame.target.hosts.held.recompiling import KeptGraph


@pytest.mark.hooks
def test_it_gets_as_far_as_a_replay_and_leaves_the_jobs_graphs_alone(managers, places):  # noqa: F811
    checker, kept, events = EagerChecker(Checking(), pytest.fail), [], []

    def adapt(backend, graph):
        def compile_graph(gm, inputs):
            kept.append(KeptGraph(graph, copy_graph(gm)))
            kept[0].note_inputs(inputs)
            return checker.backend(backend, graph.name, graph)(gm, inputs)

        return compile_graph

    torch.compiler.reset()
    with in_force(NO_KERNELS, places, events.append, adapt):
        result = torch.compile(lambda x: x.sin(), mode="reduce-overhead")(torch.nn.Parameter(torch.randn(4)))
    spec = ProbeSpec(NO_KERNELS.watching(Watch.EAGER), places, "")
    probe_graph(HeldGraph(kept[0], checker.evidence), spec, HeldProbe("call", HeldPart.GRAPH), events.append)
    jobs, probes = managers
    assert (jobs.log, jobs.running_forwards_with_pending_backwards) == (["forward warmup"], True)
    assert probes.log[::2] == ["forward warmup", "forward recording", "forward execution"]
    (tally,) = (each.tally for each in events if isinstance(each, Compared))
    assert (tally.compared, tally.backward_compared, result.requires_grad) == (3, 3, True)
