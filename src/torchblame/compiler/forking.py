"""Makes the user's own process fit to be forked, where that can be done."""

import ctypes
import mmap
import os
import sys
from contextlib import suppress
from unittest import mock

import psutil
import torch

_SOFT_PAUSE = 1
_MAP_FIXED = 0x10
_PRIVATE_IN_PLACE = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED


def obstacle_to_forking() -> str | None:
    """If there is none, OpenMP's idle threads have been let go. The next parallel op starts new ones."""
    if sys.platform != "linux":
        return "forking is safe only on Linux"
    with mock.patch.dict(os.environ, {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}):
        if torch.accelerator.is_available():
            return "an accelerator does not survive a fork"
    # A child would wait for ever for the threads of GNU's pool. The other runtimes look after this themselves.
    loaded = {region.path for region in psutil.Process().memory_maps()}
    for path in (path for path in loaded if os.path.basename(path).startswith("libgomp")):
        try:
            is_paused = ctypes.CDLL(path).omp_pause_resource_all(_SOFT_PAUSE) == 0
        except (OSError, AttributeError):
            is_paused = False
        if not is_paused:
            return f"the threads of {os.path.basename(path)} cannot be stopped"
    return None if _forks_can_differentiate() else "autograd has started threads that do not survive a fork"


def _forks_can_differentiate() -> bool:
    """A build for GPUs starts them even with none present, once it has traced a backward. Only trying tells."""
    if (child := os.fork()) == 0:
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
    """In a fork: a batch from a DataLoader's worker is in shared memory, where a write would reach the parent."""
    remap = ctypes.CDLL(None).mmap
    remap.argtypes, remap.restype = (
        [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long],
        ctypes.c_void_p,
    )
    for region in psutil.Process().memory_maps(grouped=False):
        if region.perms == "rw-s" and region.path.startswith("/dev/shm/torch_"):
            start, end = (int(address, 16) for address in region.addr.split("-"))
            content = bytes((ctypes.c_char * (end - start)).from_address(start))
            if remap(start, end - start, mmap.PROT_READ | mmap.PROT_WRITE, _PRIVATE_IN_PLACE, -1, 0) == start:
                ctypes.memmove(start, content, end - start)
