"""Internal. Records what the compiler does, and changes none of it. One file for each stage of the compiler."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from torchblame.model.trace import Trace
from torchblame.target.decisions.caches import missing_graph_caches
from torchblame.target.patching import compiling_in_process
from torchblame.target.trace import aot, dynamo, kernels, passes, schedules
from torchblame.target.trace.recorder import Recorder

_STAGES = (dynamo, aot, passes, schedules, kernels)


@contextmanager
def recording(send: Callable[[bytes], None], *, lightly: bool = False) -> Iterator[None]:
    """Sends the pieces of a trace, each a line of JSON, for as long as the block lasts.

    `lightly` leaves compiles their own speed. It lets the cache answer, and records no pass.
    """
    recorder = Recorder(send)
    with ExitStack() as stack:
        with recorder.guard("compiles that hit a cache"):
            recorder.send(Trace(torch=str(torch.__version__)))
            if not lightly:
                stack.enter_context(missing_graph_caches(lambda: recorder.subject is not None))
                stack.enter_context(compiling_in_process())
        for stage in (each for each in _STAGES if not (lightly and each is passes)):
            for what, hook in stage.hooks(recorder):
                with recorder.guard(what):
                    stack.enter_context(hook)
        yield
