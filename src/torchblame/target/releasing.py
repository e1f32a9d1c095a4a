"""Gives back the memory of a process whose compiled work is over, so that probes in other processes can have it."""

import gc
import sys

from torchblame.debug_log import swallowing


def release_memory() -> None:
    """Drops compiled code with its CUDA graphs, and empties the allocators' caches. It starts no device."""
    if "torch._dynamo" not in sys.modules:
        return
    import torch

    from torchblame.target.compare.copies.heap import release_free_memory

    with swallowing("dropping compiled code"):
        torch.compiler.reset()
    gc.collect()
    release_free_memory()
    with swallowing("emptying the device's cache"):  # After an error on the device, every call to it raises.
        torch.cuda.empty_cache()
