"""What else might run while variables point to copies: other threads, signal handlers, finalizers and modes."""

import gc
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from torchblame.model.source import Owner, owner
from torchblame.target.compare.reference.cuda_graphs import is_capturing


def obstacle() -> str | None:
    """Returns why nothing can be rehearsed just now, in words that read well after "it"."""
    if is_capturing():
        return "runs during the capture of a CUDA graph"
    if torch._C._len_torch_dispatch_stack() or torch._C._functorch.get_dynamic_layer_stack_depth():
        return "runs under a dispatch mode or a transform"
    modes = torch.overrides._get_current_function_mode_stack()
    if any(type(mode).__module__ != "torch.utils._device" for mode in modes):
        return "runs under a torch function mode"
    return obstacle_to_lending()


def obstacle_to_lending() -> str | None:
    """Returns those obstacles that also count under a mode of torchblame's own."""
    if sys.getprofile() or sys.gettrace() or torch.autograd._profiler_enabled():
        return "runs under a profiler or a debugger"
    if torch.nn.modules.module._has_any_global_hook():
        return "runs with hooks on all modules"
    return "runs beside other threads of the program" if has_other_threads() else None


def has_other_threads() -> bool:
    """Whether another thread runs the user's code, or is about to."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    if not frames:
        return False
    if threading.current_thread() is not threading.main_thread():
        return True
    pools = getattr(sys.modules.get("concurrent.futures.thread"), "_threads_queues", {})
    if any(not queue.empty() for thread, queue in list(pools.items()) if thread.is_alive()):
        return True
    codes = [getattr(getattr(each, "_target", None) or each.run, "__code__", None) for each in threading.enumerate()]
    frame: Any
    for frame in frames.values():
        while frame is not None:
            codes.append(frame.f_code)
            frame = frame.f_back
    is_users = any(code and owner(code.co_filename) is Owner.USER for code in codes)
    timers = (each for each in threading.enumerate() if isinstance(each, threading.Timer))
    return is_users or not all(_is_ours(each.function) for each in timers)


def _is_ours(function: Any) -> bool:
    return hasattr(function, "__code__") and owner(function.__code__.co_filename) is Owner.TORCHBLAME


@contextmanager
def undisturbed() -> Iterator[None]:
    """Puts off garbage collection and the program's signal handlers until the block has ended."""
    arrived: list[int] = []
    handlers: dict[int, Any] = {}
    try:
        with ExitStack() as stack:
            if gc.isenabled():
                gc.disable()
                stack.callback(gc.enable)
            for number in signal.valid_signals() if threading.current_thread() is threading.main_thread() else ():
                if callable(handler := signal.getsignal(number)):
                    handlers[number] = handler
                    stack.callback(signal.signal, number, handler)
                    signal.signal(number, lambda number, frame: arrived.append(number))
            yield
    finally:
        for each in arrived:  # Raising it again would wake an event loop a second time.
            handlers[each](each, sys._getframe())


@contextmanager
def same_function_modes() -> Iterator[None]:
    """Takes away any torch function mode that the block leaves in force."""
    before = torch.overrides._get_current_function_mode_stack()
    try:
        yield
    finally:
        for _ in range(torch._C._len_torch_function_stack()):
            torch._C._pop_torch_function_stack()
        for mode in before:
            torch._C._push_on_torch_function_stack(mode)
