"""Allocates, compares and releases host memory through the C library, where torch is slower or cannot."""

import ctypes
import mmap
from typing import Any

import torch

_libc = ctypes.CDLL(None)
_memcmp = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(("memcmp", _libc))
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(("madvise", _libc))
_HUGE_PAGES_FROM = 4 << 20


def allocate_bytes(size: int, device: Any, *, pinned: bool = False) -> Any:
    """Returns uninitialised bytes. It asks for huge pages, since page faults would dominate a large copy."""
    room = torch.empty(size, dtype=torch.uint8, device=device, pin_memory=pinned)
    if size >= _HUGE_PAGES_FROM and room.is_cpu and not pinned and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -room.data_ptr() % mmap.PAGESIZE
        _madvise(room.data_ptr() + skipped, size - skipped, mmap.MADV_HUGEPAGE)
    return room


def same_memory(a: Any, b: Any) -> bool:
    """Whether two contiguous tensors hold the same bytes."""
    if a.nbytes != b.nbytes or not a.nbytes or (a.data_ptr() == b.data_ptr() and a.device == b.device):
        return bool(a.nbytes == b.nbytes)
    if a.is_cpu and b.is_cpu:
        return bool(_memcmp(a.data_ptr(), b.data_ptr(), a.nbytes) == 0)
    return bool(torch.equal(a, b))


def release_free_memory() -> None:
    """Hands freed memory back to the system. glibc keeps that of tensors under 32 MiB, often without using it again."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(ctypes.c_size_t(0))
