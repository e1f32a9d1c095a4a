"""Makes the user's own process fit to be forked, where that can be done."""

import ctypes
import functools
import mmap
import os
import sys
from contextlib import suppress
from unittest import mock

import psutil
import torch

from torchblame.model.environment import NO_FORK_VARIABLE

_SOFT_PAUSE = 1
_MAP_FIXED = 0x10
_PRIVATE_IN_PLACE = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED


def obstacle_to_forking() -> str | None:
    """Returns why this process must not be forked, or None. In that case OpenMP's idle threads have been stopped."""
    if sys.platform != "linux":
        return "forking is safe only on Linux"
    if os.environ.get(NO_FORK_VARIABLE):
        return f"{NO_FORK_VARIABLE} is set"
    with mock.patch.dict(os.environ, {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}):
        if torch.accelerator.is_available():
            return "an accelerator does not survive a fork"
    _openmp_libraries.cache_clear()
    try:
        return None if _forks_can_differentiate() else "autograd has started threads that do not survive a fork"
    except OSError as error:
        return f"it could not be forked ({error})"


def fork() -> int:
    """Like `os.fork`, for a process that has run parallel ops. The child can run them too, and can compile."""
    # A child would wait for ever for the threads of GNU's pool. The other runtimes look after this themselves.
    for path in _openmp_libraries():
        pause = getattr(ctypes.CDLL(path), "omp_pause_resource_all", None)
        if pause is None or pause(_SOFT_PAUSE) != 0:
            raise OSError(f"the threads of {os.path.basename(path)} cannot be stopped")
    pid = os.fork()
    if pid == 0 and (compiling := sys.modules.get("torch._inductor.async_compile")):
        compiling.AsyncCompile.pool.cache_clear()  # Its threads have stayed behind.
    return pid


@functools.cache
def _openmp_libraries() -> set[str]:
    loaded = {region.path for region in psutil.Process().memory_maps()}
    return {path for path in loaded if os.path.basename(path).startswith("libgomp")}


def _forks_can_differentiate() -> bool:
    """Whether a fork can run a backward. A GPU build starts autograd's threads even with no GPU, so this tries one."""
    if (child := fork()) == 0:
        try:
            with torch.inference_mode(False), torch.enable_grad():
                torch.ones((), device="cpu", requires_grad=True).neg().backward()
            os._exit(0)
        finally:
            os._exit(1)
    with suppress(ChildProcessError):  # The program may have chosen to ignore its children.
        return os.waitpid(child, 0)[1] == 0
    return True


def unshare_tensors() -> None:
    """Gives a fork its own copy of tensors in shared memory, such as batches, so that no write reaches the parent."""
    remap = ctypes.CDLL(None).mmap
    remap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    remap.restype = ctypes.c_void_p
    for region in psutil.Process().memory_maps(grouped=False):
        if region.perms == "rw-s" and region.path.startswith("/dev/shm/torch_"):
            start, end = (int(address, 16) for address in region.addr.split("-"))
            content = bytes((ctypes.c_char * (end - start)).from_address(start))
            if remap(start, end - start, mmap.PROT_READ | mmap.PROT_WRITE, _PRIVATE_IN_PLACE, -1, 0) == start:
                ctypes.memmove(start, content, end - start)
