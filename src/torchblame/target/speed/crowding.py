"""Lets kernels be timed while other programs keep some of the cores busy.

A parallel loop waits for its slowest thread. If that one shares its core, every kernel takes about one turn of the
scheduler, whether it is slow or not.
"""

import ctypes
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

_WATCH = 0.25


def free_cores() -> int:
    """Returns how many of this process's cores other processes leave alone."""
    own, started = time.process_time(), time.perf_counter()
    loads = psutil.cpu_percent(_WATCH, percpu=True)
    own = (time.process_time() - own) / (time.perf_counter() - started)
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(loads))
    return max(1, round(len(allowed) - sum(load for core, load in enumerate(loads) if core in allowed) / 100 + own))


@contextmanager
def on_free_cores(notes: list[str]) -> Iterator[None]:
    """Gives this thread's parallel loops no more threads than there are free cores, and notes it if that is fewer."""
    # torch.set_num_threads would also change, for good, how MKL shares out its work.
    limit, threads = getattr(ctypes.CDLL(None), "omp_set_num_threads", None), torch.get_num_threads()
    if limit is None or threads == 1 or (free := free_cores()) >= threads:
        yield
        return
    notes.append(f"Other programs kept cores busy, so kernels were timed on {free} of the job's {threads} threads.")
    limit(free)
    try:
        yield
    finally:
        limit(threads)
