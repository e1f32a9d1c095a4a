"""The call of torch.compile itself, and Dynamo's work on each frame."""

import functools
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from torchblame.model.decisions.kinds import Trait, kinds_with
from torchblame.model.decisions.plan import Rung
from torchblame.model.protocol.events import RECOMPILE_LIMIT, FellBack
from torchblame.model.source import PACKAGE
from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.frontends.doors import Door
from torchblame.target.patching import Patch, patches, replaced, resolve, wrapped

_OPTIMIZE = "torch._dynamo.eval_frame:_optimize"
ENTRY_POINTS = (_OPTIMIZE, "torch._dynamo.compiled_autograd:_enable")
"""The functions through which a program starts to use the compiler."""
EVAL_FRAME = "torch._dynamo.eval_frame"
_CALLBACK = f"{EVAL_FRAME}:_callback_from_stance"
"""Every call of a compiled function gets Dynamo's frame callback from this."""
_MANY_RECOMPILES = 64


def before_first_call(entry_point: str, action: Callable[[], None]) -> Patch:
    """Runs `action` as late as possible, so that the script's own imports, settings and patches come first.

    This imports nothing beyond the entry point's own module.
    """
    pending = [action]

    def enter(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not pending:
            return original(*args, **kwargs)
        pending.pop()()
        return resolve(entry_point)(*args, **kwargs)

    return wrapped(entry_point, enter)


def noticing_calls(notice: Callable[[], None]) -> Patch:
    """Calls `notice` at each call of a compiled function, even one that needs no new compile."""

    def callback_for(original: Callable[..., Any], callback: Any) -> Any:
        if callback:
            notice()
        return original(callback)

    return wrapped(_CALLBACK, callback_for, takes=("callback",))


@patches
def hook(board: Switchboard) -> Iterator[Patch]:
    def optimize(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # torch's ready-made off switches also stop the tracing that torch.cond and flex_attention depend on.
        if board.plan.rung is Rung.NONE and board.steering:
            return _ahead_of_time if kwargs.get("nopython") and _can_aot_compile() else _uncompiled
        if board.steering and any(map(board.touches, kinds_with(Trait.BREAKS_GRAPHS))):
            kwargs["nopython"] = False  # These switches work by breaking the graph.
        return original(*args, **kwargs)

    def no_callback(original: Callable[..., Any], callback: Any) -> Any:
        return None if board.steering else original(callback)

    def compile_frame(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with board.compiling():
            return original(*args, **kwargs)

    def exceeds_limit(original: Callable[..., Any], size: Any, *args: Any, **kwargs: Any) -> Any:
        exceeded, limit = original(size, *args, **kwargs)
        # These switches work by recompiling.
        if any(map(board.touches, kinds_with(Trait.RECOMPILES))) and size.num_cache_entries < _MANY_RECOMPILES:
            return False, ""
        if exceeded:
            board.emit(FellBack(RECOMPILE_LIMIT))
        return exceeded, limit

    yield wrapped(_OPTIMIZE, optimize)
    # For what went through torch.compile before the hooks were in place.
    if board.plan.rung is Rung.NONE:
        yield wrapped(_CALLBACK, no_callback, takes=("callback",))
    yield wrapped("torch._dynamo.convert_frame:_compile", compile_frame, takes=("code",))
    yield wrapped("torch._dynamo.convert_frame:exceeds_recompile_limit", exceeds_limit, takes=("cache_size",))
    skipped = "torch._dynamo.trace_rules:SKIP_DIRS_RE"
    # Autograd calls some hooks in the middle of compiled code, where Dynamo would take them for the user's.
    yield replaced(skipped, re.compile(f"{resolve(skipped).pattern}|{re.escape(str(PACKAGE) + os.sep)}"))


def _uncompiled(target: Any) -> Any:
    """Stands in for torch.compile. A module still gets a wrapper: scripts and checkpoints rely on `_orig_mod`."""
    if isinstance(target, resolve("torch.nn:Module")):
        return resolve("torch.compiler:disable")(target)
    return target


def _can_aot_compile() -> bool:
    return bool(getattr(resolve("torch._dynamo.config"), "enable_aot_compile", False))


def _ahead_of_time(target: Any) -> Any:
    """Stands in for torch.compile where the script may go on to call `aot_compile`."""
    made = _uncompiled(target)
    if made is not target:
        vars(made)["_aot_compile"] = lambda inputs: None
        return made

    @functools.wraps(target)
    def function(*args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs)

    vars(function)["aot_compile"] = lambda inputs: resolve(Door.AOT_COMPILE.value)(target, inputs, None, None)
    return function
