import subprocess
import sys

import pytest

SCRIPT = """
import contextlib, os, sys
from torchblame.target.hosts.warmup import warm_up
from torchblame.model.protocol.places import Places

resume = warm_up(Places(*sys.argv[1:]))
if os.fork() == 0:
    import torch

    resume()
    x = torch.ones(600, 600, requires_grad=True)
    torch.compile(lambda x: (x @ x).sum(), backend="aot_eager")(x).backward()
    print(x.grad[0, 0].item(), flush=True)
    os._exit(0)
os.wait()

import torch
from torchblame.target.hosts.forking import obstacle_to_forking

torch.compile(torch.nn.Linear(2, 2), backend="aot_eager")(torch.ones(2)).sum().backward()
if obstacle_to_forking() is None and os.fork() == 0:
    torch.ones((), requires_grad=True).backward()
    os._exit(0)
with contextlib.suppress(ChildProcessError):
    assert os.wait()[1] == 0
"""


@pytest.mark.skipif(sys.platform != "linux", reason="probes are forked only on Linux")
def test_any_fork_that_is_made_can_run_threads_and_a_backward_pass(places):
    folders = [places.kernels, places.graphs, places.kernels, places.users_cache]
    result = subprocess.run([sys.executable, "-c", SCRIPT, *folders], capture_output=True, text=True, timeout=600)
    assert (result.stdout, result.returncode) == ("1200.0\n", 0), result.stderr
