"""Trains small parallel models on two gloo ranks under a Checker, and prints what each rank found, as JSON."""

import json
import os
import sys
import tempfile

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.multiprocessing as mp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

from torchblame.model.checks.comparison import Checking
from torchblame.model.decisions.plan import Rung
from torchblame.target.compare import EagerChecker
from torchblame.target.compare.reference.graphs import copy_graph
from torchblame.target.decisions.rungs import backend_for
from torchblame.target.origins import Graph

STEPS = 2


class Block(nn.Module):
    def __init__(self, width, recomputed=False, dropout=0.0):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.recomputed, self.dropout = recomputed, nn.Dropout(dropout)

    def inner(self, x):
        return self.down(self.dropout(torch.tanh(self.up(self.norm(x))))).sin()

    def forward(self, x):
        return x + (checkpoint(self.inner, x, use_reentrant=False) if self.recomputed else self.inner(x))


def blocks(dtype, width=16, **options):
    return nn.Sequential(Block(width, **options), Block(width, **options)).to(dtype)


def tensor_parallel(mesh, dtype, compile, **options):
    model = blocks(dtype, **options)
    for block in model:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model, compile(model)


def sequence_parallel(mesh, dtype, compile):
    model = blocks(dtype)
    for block in model:
        up, down = ColwiseParallel(input_layouts=Shard(1)), RowwiseParallel(output_layouts=Shard(1))
        parallelize_module(block, mesh, {"norm": SequenceParallel(), "up": up, "down": down})
    return model, compile(model)


def data_parallel(mesh, dtype, compile):
    model = nn.Sequential(nn.Linear(16, 400), blocks(dtype, 400)).to(dtype)
    return model, compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=2))


def sharded(mesh, dtype, compile):
    model = blocks(torch.float32)
    for block in model:
        block.forward = compile(block.forward)
        fully_shard(block, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype), reshard_after_forward=True)
    return model, fully_shard(model, mesh=mesh)


def by_hand(mesh, dtype, compile):
    model = blocks(dtype)

    def exchange(x):
        gathered = funcol.all_gather_tensor(x.detach().sin(), 0, mesh)
        swapped = funcol.all_to_all_single(funcol.reduce_scatter_tensor(gathered, "avg", 0, mesh), None, None, mesh)
        total, peak = funcol.all_reduce_coalesced([swapped, x.detach().amax(0)], "sum", mesh)
        return model(x + total + peak + funcol.broadcast(swapped.cos(), 1, mesh))

    compiled = compile(exchange)
    return model, lambda x: compiled(funcol.all_reduce(x, "sum", mesh))


JOBS = {
    "tensor parallel": tensor_parallel,
    "recomputed": lambda *args: tensor_parallel(*args, recomputed=True),
    "dropout": lambda *args: tensor_parallel(*args, dropout=0.2),
    "sequence parallel": sequence_parallel,
    "data parallel": data_parallel,
    "sharded": sharded,
    "by hand": by_hand,
}
WRONG = {
    "healthy": torch.tanh,
    "result": lambda x: 0.7 * x.tanh(),
    "gradient": lambda x: (y := x.tanh()) + (y - y.detach()),
    "nan": lambda x: x.tanh() * x.sqrt() / x.sqrt(),
}


def planted(rung, wrong):
    def backend(gm, example_inputs):
        if wrong == "raises":
            raise NotImplementedError("planted")
        for module in gm.modules():
            if isinstance(module, torch.fx.GraphModule):
                for node in module.graph.find_nodes(op="call_function", target=torch.tanh):
                    node.target = WRONG[wrong]
                module.recompile()
        return backend_for(rung, {})(gm, example_inputs)

    return backend


def probe(evidence, backend):
    """Makes the call again on this rank alone, and says how it went."""
    checker = EagerChecker(Checking(), lambda fault: None)
    with evidence.again():
        tensors, leaves = evidence.copies()
        args = evidence.traced.arguments(tensors)
        results = [*checker.backend(backend, "probe")(copy_graph(evidence.traced.gm), args)(*args), *tensors]
        incoming = evidence.incoming or {0: torch.ones_like(results[0])}
        leaves = [leaf for leaf in leaves if leaf is not None]
        torch.autograd.grad([results[i] for i in incoming], leaves, list(incoming.values()), allow_unused=True)
    tally = checker.tally
    return tally.fault.symptom if tally.fault else f"{tally.compared} + {tally.backward_compared} right"


def run_job(mesh, job, dtype, wrong, rung):
    """Only rank 0 has the fault, so only it goes on to float64 and to probes."""
    torch.compiler.reset()
    torch.manual_seed(0)
    rung, mine, probes = Rung[rung], wrong if dist.get_rank() == 0 or wrong == "raises" else "healthy", []

    def hold(fault):
        probes.extend(probe(checker.evidence, planted(Rung.AOT_AUTOGRAD, each)) for each in (mine, "healthy"))

    checker = EagerChecker(Checking(), hold)
    backend = checker.backend(planted(rung, mine), job, Graph(job, job, ()))
    model, call = JOBS[job](mesh, getattr(torch, dtype), lambda f: torch.compile(f, backend=backend))
    try:
        for _ in range(STEPS):
            call(torch.randn(4, 6, 16, dtype=getattr(torch, dtype))).float().square().mean().backward()
            model.zero_grad()
    except torch._dynamo.exc.BackendCompilerFailed:
        probes.append(probe(checker.evidence, planted(Rung.AOT_AUTOGRAD, "healthy")))
    tally = checker.tally
    return {
        "fault": tally.fault and tally.fault.symptom,
        "undecided": tally.first_undecided and str(tally.first_undecided),
        "obstacles": sorted(reason.name for reason in tally.obstacles),
        "compared": [tally.compared, tally.backward_compared],
        "probes": probes,
    }


def rank_main(rank, folder, runs):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    found = [None, None]
    dist.all_gather_object(found, [run_job(mesh, *run) for run in runs])
    if rank == 0:
        print(json.dumps(list(zip(*found, strict=True))), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(rank_main, args=(folder, json.loads(sys.argv[1])), nprocs=2)
