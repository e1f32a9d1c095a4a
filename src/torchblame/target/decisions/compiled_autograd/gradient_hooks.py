"""A hook on gradients being registered, and each line of it being run. Off: the hook ends before that line.

This changes what the program computes, in the ordinary engine too. So it serves only to find a line, never as a cure.
"""

import functools
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch

from torchblame.model.decisions.decision import Decision, decision_id
from torchblame.model.decisions.kinds import Kind
from torchblame.model.source import Owner, distinct, live_frames, owner, pick_sources
from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.patching import Patch, patches, wrapped

_REGISTERING = (
    "torch:Tensor.register_hook",
    "torch:Tensor.register_post_accumulate_grad_hook",
    "torch.nn:Module.register_full_backward_hook",
    "torch.nn:Module.register_full_backward_pre_hook",
)


class _EndedEarly(BaseException):
    pass


@patches
def hook(board: Switchboard) -> Iterator[Patch]:
    def register(original: Callable[..., Any], holder: Any, hook: Any, *args: Any, **kwargs: Any) -> Any:
        code = _code_of(hook)
        if code is None or owner(code.co_filename) not in (Owner.USER, Owner.LIBRARY):
            return original(holder, hook, *args, **kwargs)
        lines = distinct([*pick_sources([(code.co_filename, code.co_firstlineno)]), *pick_sources(live_frames())])
        id = decision_id(Kind.HOOK, f"{code.co_name}@{code.co_filename}:{code.co_firstlineno}".replace("/", "."))
        whole = Decision(Kind.HOOK, id, f"hook {code.co_name}", source=lines)
        if not board.decide(whole):
            return torch.utils.hooks.RemovableHandle(OrderedDict())

        def run(*given: Any) -> Any:
            return _run_allowed_lines(board, whole, code, functools.partial(hook, *given))

        return original(holder, run, *args, **kwargs)

    for path in _REGISTERING:
        yield wrapped(path, register, takes=("self", "hook"))


def _code_of(hook: Any) -> CodeType | None:
    function = getattr(hook, "func", hook)
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)


def _run_allowed_lines(board: Switchboard, whole: Decision, code: CodeType, call: Callable[[], Any]) -> Any:
    def before_each_line(frame: FrameType, event: str, _: object) -> Any:
        if event == "line":
            lines = distinct([*pick_sources([(code.co_filename, frame.f_lineno)]), *whole.source[1:]])
            id = f"{whole.id}/{frame.f_lineno}"
            if not board.decide(Decision(Kind.HOOK, id, whole.name, source=lines, parent=whole.id)):
                raise _EndedEarly
        return before_each_line

    before = sys.gettrace()
    sys.settrace(lambda frame, *_: before_each_line if frame.f_code is code else None)
    try:
        return call()
    except _EndedEarly:
        return None
    finally:
        sys.settrace(before)
