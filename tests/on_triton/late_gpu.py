"""Importing this imitates a GPU on which every Triton kernel with `erf` in it reads out of bounds.

As in CUDA, that launch returns as usual, and each later launch, wait or read raises, in its own words.
"""

from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from torchblame.target.errors import device

_FAULT = "an illegal memory access was encountered"
_run = CachingAutotuner.run


class Stream:
    has_faulted = False

    def query(self):
        self.synchronize()
        return True

    def synchronize(self):
        if self.has_faulted:
            raise RuntimeError(f"CUDA error: {_FAULT}")


def _launch(tuner, *args, **kwargs):
    if stream.has_faulted:
        raise RuntimeError(f"Triton Error [CUDA]: {_FAULT}")
    _run(tuner, *args, **kwargs)
    stream.has_faulted = "libdevice.erf" in tuner.fn.src


stream = Stream()
device.streams = lambda: [stream]
CachingAutotuner.run = _launch
