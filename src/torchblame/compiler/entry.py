"""The call of torch.compile itself, and Dynamo's work on each frame."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torchblame.compiler.patching import resolve, wrapped
from torchblame.compiler.switchboard import Switchboard
from torchblame.model.events import FellBack
from torchblame.model.plan import Rung

MODULE = "torch._dynamo.eval_frame"
"""Once this is imported, `before_first_compile` can be entered without importing anything more."""
_OPTIMIZE = f"{MODULE}:_optimize"


@contextmanager
def before_first_compile(action: Callable[[], None]) -> Iterator[None]:
    """Runs `action` as late as possible, so that the script's own imports, settings and patches come first."""
    pending = [action]

    def optimize(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not pending:
            return original(*args, **kwargs)
        pending.pop()()
        return resolve(_OPTIMIZE)(*args, **kwargs)

    with wrapped(_OPTIMIZE, optimize):
        yield


@contextmanager
def hook(board: Switchboard) -> Iterator[None]:
    from torchblame.compiler.graphs import for_torch_itself

    def optimize(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # torch's ready-made off switches also stop the tracing that torch.cond and flex_attention depend on.
        if board.plan.rung is Rung.NONE and not for_torch_itself():
            return _uncompiled
        return original(*args, **kwargs)

    def compile_frame(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with board.compiling():
            return original(*args, **kwargs)

    def exceeds_limit(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        exceeded, limit = original(*args, **kwargs)
        if exceeded:
            board.emit(FellBack("Dynamo hit its recompile limit"))
        return exceeded, limit

    with (
        wrapped(_OPTIMIZE, optimize),
        wrapped("torch._dynamo.convert_frame:_compile", compile_frame, takes=("code",)),
        wrapped("torch._dynamo.convert_frame:exceeds_recompile_limit", exceeds_limit),
    ):
        yield


def _uncompiled(target: Any) -> Any:
    """A module keeps its wrapper, since scripts reach for `_orig_mod` and store its name in checkpoints."""
    if isinstance(target, resolve("torch.nn:Module")):
        return resolve("torch.compiler:disable")(target)
    return target
