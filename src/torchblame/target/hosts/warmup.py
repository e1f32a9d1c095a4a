"""Pays torch's start-up costs in a process that will be forked for each probe."""

import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from unittest import mock

from torchblame.debug_log import swallowing
from torchblame.model.protocol.places import CACHE_VARIABLE, Places
from torchblame.target.patching import resolve, wrapped


def warm_up(places: Places) -> Callable[[], None]:
    """Warms up torch, and returns what each child must call first. Raises RuntimeError if it is not safe to fork."""
    # Counting GPUs through the driver would initialise it, and that does not survive a fork.
    with mock.patch.dict(os.environ, {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}):
        import torch

        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # A thread pool that has been used does not survive a fork either.
        prepare(places)
        # Dynamo times each graph's guards for its logs, after flushing the processor's caches.
        resolve("torch._dynamo.guards").profile_guard_manager = lambda *_: 0.0
        # With a GPU present, Dynamo initialises CUDA even for a CPU graph.
        if not torch.cuda.is_available() and not torch.xpu._is_compiled():
            with swallowing("warming up"):
                _compile_something(places)
            _forget()
        else:
            with swallowing("reading torch's key"):
                resolve("torch._inductor.codecache:torch_key")()  # Triton's kernels are filed under it.
    if torch.cuda.is_initialized():
        raise RuntimeError("CUDA was initialised while torch was imported")

    def resume() -> None:
        torch.set_num_threads(threads)
        torch.default_generator.seed()
        if "numpy.random" in sys.modules:
            sys.modules["numpy.random"].seed()

    return resume


def warm_up_copy(places: Places) -> None:
    """Warms up a fork of the user's process. It compiles nothing, since their patches may make any compile crash."""
    prepare(places)
    _forget()
    resolve("torch._inductor.async_compile:AsyncCompile.pool").cache_clear()  # Its threads have stayed behind.


def prepare(places: Places) -> None:
    """Does what any compile would do first."""
    for module in ("torchblame.target.decisions.hooks", "torch._inductor.compile_fx", "torch._inductor.codegen.cpp"):
        importlib.import_module(module)
    from torchblame.target.decisions.builds import building_whole
    from torchblame.target.decisions.caches import borrowing_kernels

    # Learning what the CPU can do takes kernels. In the first run's folder, only one process builds each.
    with (
        mock.patch.dict(os.environ, {CACHE_VARIABLE: places.first_kernels}),
        building_whole(),
        borrowing_kernels(Path(places.users_cache), links=True),
        swallowing("learning what the CPU can do"),
    ):
        resolve("torch._inductor.cpu_vec_isa:valid_vec_isa_list")()


def _compile_something(places: Places) -> None:
    """Goes once through all that a compile does, short of building a kernel, which no probe could use."""
    import torch

    from torchblame.target.decisions.builds import building_whole
    from torchblame.target.decisions.caches import borrowing_kernels

    def refuse(build: Callable[..., None], lock: str, *args: object) -> None:
        if "precompiled_headers" not in lock:
            raise RuntimeError("not built")
        build(lock, *args)

    layer = torch.nn.Linear(4, 4)
    with (
        building_whole(),
        borrowing_kernels(Path(places.users_cache), links=True),
        torch._inductor.config.patch(fx_graph_cache=False, compile_threads=1),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        # In a build for GPUs, even with none present, tracing a backward starts threads without which no fork has one.
        with torch.set_grad_enabled(not torch.backends.cuda.is_built()):
            torch.compile(lambda x: layer(x))(torch.ones(4, 4))
        with wrapped("torch._inductor.codecache:_worker_compile_cpp", refuse), torch.no_grad():
            torch.compile(lambda x: torch.sin(x).sum(0))(torch.ones(4, 4))


def _forget() -> None:
    """Drops what the throwaway compile worked out from tables and settings that a script may go on to change."""
    import torch

    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    torch._inductor.metrics.reset()
    torch._inductor.codecache.CppPythonBindingsCodeCache.cache_clear()
    torch._inductor.decomposition.fast_random_decomps.cache_clear()
    torch._subclasses.FakeTensorMode.cache_clear()
