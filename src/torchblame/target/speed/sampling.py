"""Looks at the job's stack now and then, to see what runs eagerly that was meant to be compiled."""

import inspect
import os
import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import torch

from torchblame.model.source import Owner, owner, pick_sources
from torchblame.model.speed.account import Bypass, Compile, Function
from torchblame.target.speed.compiles import Compiles
from torchblame.target.speed.stopwatch import Stopwatch

_TORCH = os.path.dirname(torch.__file__)
_NEVER_COMPILED = tuple(
    os.path.join(_TORCH, each)
    for each in ("autograd/graph.py", "utils/data/", "distributed/distributed_c10d.py", "serialization.py")
)
_COMPUTING = (os.path.join(_TORCH, "nn/"), os.path.join(_TORCH, "_dynamo/eval_frame.py"))
"""A module runs in the first, and a function that is marked with `disable` is called from the second."""
_MODULE_CALL = torch.nn.Module._call_impl.__code__


@dataclass
class _Original:
    function: Function
    modules: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)
    methods: frozenset[CodeType] = frozenset()


class Sampler:
    def __init__(self, stopwatch: Stopwatch, compiles: Compiles) -> None:
        self._stopwatch, self._compiles = stopwatch, compiles
        self._originals: dict[CodeType, _Original] = {}

    def watch(self, function: Function, target: Any) -> None:
        """Looks out for calls of this function or module that do not go through its compiled form."""
        is_module = isinstance(target, torch.nn.Module)
        if code := _code_of(target.forward if is_module else target):
            original = self._originals.setdefault(code, _Original(function))
            if is_module:
                original.modules.add(target)
                own = (kind for kind in type(target).__mro__ if not kind.__module__.startswith("torch."))
                methods = (each for kind in own for name, each in vars(kind).items() if name != "__call__")
                original.methods = frozenset(filter(None, map(_code_of, filter(inspect.isfunction, methods))))

    def look(self, seconds: float) -> None:
        """Charges what each thread is doing now with these seconds. It is called from a thread of its own."""
        for thread, frame in sys._current_frames().items():
            top = next(iter(self._stopwatch.stacks.get(thread, ())[-1:]), None)
            if top is None:
                self._outside(frame, seconds)
            elif top.is_call and top.function:
                top.function.samples += 1
                if blamed := self._behind(frame):
                    blamed.eager_samples[top.function.number] = blamed.eager_samples.get(top.function.number, 0) + 1

    def _behind(self, innermost: FrameType) -> Compile | None:
        """Returns the compile that left this frame to run eagerly, if compiling could have made it any faster."""
        if owner(innermost.f_code.co_filename) in (Owner.PYTHON, Owner.TORCHBLAME):
            return None
        computes = False
        for frame in _outwards(innermost):
            code = frame.f_code
            if code.co_filename.startswith(_NEVER_COMPILED) or owner(code.co_filename) is Owner.TORCHBLAME:
                return None
            if noted := self._compiles.given_up.get(code):
                is_the_break = not computes and any(each.line == frame.f_lineno for each in noted.breaks)
                return None if is_the_break else noted
            if noted := self._compiles.rewritten.get(code):
                return noted if computes else None
            computes = computes or code.co_filename.startswith(_COMPUTING)
        return None

    def _outside(self, innermost: FrameType, seconds: float) -> None:
        frames = list(_outwards(innermost))
        for index, frame in reversed(list(enumerate(frames))):
            if (original := self._originals.get(frame.f_code)) and _is_of(original, frame):
                callers = frames[index + 1 :]
                entry = max((i for i, each in enumerate(callers) if each.f_code in original.methods), default=-1)
                method = callers[entry].f_code.co_name if entry >= 0 else ""
                bypass = _bypass(original, method, callers[entry + 1 :])
                bypass.seconds, bypass.calls_forward = bypass.seconds + seconds, True
                return
        # Another method counts only while it runs a submodule, since it may as well be saving or loading.
        inside = next((index for index, frame in enumerate(frames) if frame.f_code is _MODULE_CALL), len(frames))
        for index, frame in list(enumerate(frames))[inside + 1 :]:
            for original in list(self._originals.values()):
                if frame.f_code in original.methods and _is_of(original, frame):
                    _bypass(original, frame.f_code.co_name, frames[index + 1 :]).seconds += seconds
                    return


def _bypass(original: _Original, method: str, callers: list[FrameType]) -> Bypass:
    if method not in (bypasses := original.function.bypasses):
        lines = [(each.f_code.co_filename, each.f_lineno) for each in callers]
        bypasses[method] = Bypass(method, pick_sources(lines), calls_forward=False)
    return bypasses[method]


def _is_of(original: _Original, frame: FrameType) -> bool:
    """Whether the frame is the compiled module's own. Its class may have other instances, such as a teacher."""
    if not original.modules:
        return not original.methods
    receiver = frame.f_locals.get(next(iter(frame.f_code.co_varnames), ""))
    return any(receiver is each for each in original.modules)


def _code_of(function: Any) -> CodeType | None:
    """Returns the function's own code. That of a decorator is shared with other functions."""
    return getattr(inspect.unwrap(function), "__code__", None)


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
