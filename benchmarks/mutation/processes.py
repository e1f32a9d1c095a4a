"""Runs each piece of work in a fork of one warm process, and builds each kernel only once."""

import ctypes
import gc
import importlib
import os
import pickle
import re
import shutil
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch._inductor import codecache

from torchblame.target.hosts.forking import obstacle_to_forking

T = TypeVar("T")
_LONGEST_SECONDS = 900
_USED_BY_A_DIAGNOSIS = (
    "api.hosting",
    "driver.session.diagnosing",
    "target.agent.comparing",
    "target.crossref",
    "target.decisions.hooks",
)


class CrashError(Exception):
    """The work raised, or its process died."""


def isolated(work: Callable[[], T], *, quiet: bool = True) -> T:
    """Returns what the work returns in a fork, so that neither its patches nor its crash reach this process."""
    reading, writing = os.pipe()
    sys.stdout.flush()
    if (child := os.fork()) == 0:
        try:
            signal.alarm(_LONGEST_SECONDS)
            for stream in (1, 2) if quiet else ():
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            try:
                answer: object = work()
            except Exception as error:
                traceback.print_exc()
                answer = CrashError(f"{type(error).__name__}: {error}"[:300])
            sys.stdout.flush()
            with open(writing, "wb") as pipe:
                pickle.dump(answer, pipe)
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        try:
            answer = pickle.load(pipe)
        except EOFError:
            answer = None
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if answer is None or isinstance(answer, CrashError):
        raise answer or CrashError(f"the process ended with status {status}")
    return answer


def warm_up(folder: Path) -> None:
    """Pays the costs of a first compile, and makes all forks from now on keep their kernels in the folder."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1
    torch._inductor.config.fx_graph_cache = False  # A fault is no part of a cache key.
    torch._functorch.config.enable_autograd_cache = False
    _share_kernels(folder / "kernels")
    layer = torch.nn.Linear(4, 4)
    torch.compile(lambda x: layer(x).softmax(-1))(torch.ones(4, 4)).sum().backward()
    torch._dynamo.reset()
    for module in _USED_BY_A_DIAGNOSIS:
        importlib.import_module(f"torchblame.{module}")
    if obstacle := obstacle_to_forking():
        sys.exit(f"A fault reaches only probes that are forks, and {obstacle}. Use a CPU build of torch on Linux.")
    gc.collect()
    gc.freeze()


def cache_graphs(folder: Path) -> None:
    """Keeps this process's compiled graphs in a folder, which must serve only one mutant."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
    torch._inductor.config.fx_graph_cache = True
    torch._functorch.config.enable_autograd_cache = True


def _share_kernels(store: Path) -> None:
    """Makes builds use one store, whatever their cache folder. A library's name is a hash of its source and flags.

    Linking against torch takes a third of a build, so kernels find its symbols in the process instead.
    """
    for library in ("libc10.so", "libtorch_cpu.so", "libtorch_python.so"):
        ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / library), ctypes.RTLD_GLOBAL)
    store.mkdir(parents=True, exist_ok=True)
    build = codecache._worker_compile_cpp

    def build_once(lock: str, builders: Sequence[Any]) -> None:
        target = Path(builders[-1].get_target_file_path())
        kept = store / target.name
        if target.suffix == ".so" and kept.exists():
            with suppress(FileExistsError):
                target.symlink_to(kept)
            return
        builders[-1]._libraries_args = re.sub(r"-ltorch\w*", "", builders[-1]._libraries_args)
        build(lock, builders)
        if target.suffix == ".so":
            Path(shutil.copy(target, store / f"{os.getpid()}.draft")).replace(kept)

    codecache._worker_compile_cpp = build_once
