"""Watches each call that a rehearsal makes, and stops it before one that may have an effect outside its copies."""

import contextvars
import inspect
import random
import sys
from collections.abc import Callable
from contextlib import nullcontext
from types import CodeType, FrameType
from typing import Any, NoReturn, TypeVar

import torch
from torch.utils.hooks import RemovableHandle

from torchblame.debug_log import swallowed
from torchblame.model.source import Owner
from torchblame.target.compare.original import harmless, surroundings
from torchblame.target.compare.original.copying import Before, native_name
from torchblame.target.compare.original.stopping import Stopped
from torchblame.target.compare.original.tensors import Tensors, VettedOps
from torchblame.target.compare.original.variables import Variables
from torchblame.target.patching import assigned

T = TypeVar("T")
_ASKS = ("is_compiling", "is_dynamo_compiling", "is_exporting")


class UnrehearsableError(Exception):
    """The original could not be run to its end. The text says why, and reads well after "it"."""


class _Paused:
    """Lets torchblame's own code run unwatched."""

    def __enter__(self) -> None:
        self._trace, self._profile = sys.gettrace(), sys.getprofile()
        sys.settrace(None)
        sys.setprofile(None)

    def __exit__(self, *_: object) -> None:
        sys.settrace(self._trace)
        sys.setprofile(self._profile)


class Fence:
    """Holds the copies of one rehearsal, and runs code on them."""

    def __init__(self, before: Before, tensors: Tensors, *, keeps_activations: bool) -> None:
        self.tensors, self._keeps_activations = tensors, keeps_activations
        self.needs_activations = False
        """Whether it was stopped because the original takes gradients itself."""
        self.variables = Variables(before, tensors, self._stop, _Paused)
        self.names: set[str] = set()
        """The attributes and globals that the code mentions."""
        self.asked_if_compiling: set[Owner] = set()
        self.has_used_addresses = False
        self._owners: dict[CodeType, Owner] = {}
        self._generators: set[FrameType] = set()
        self._setting_up: FrameType | None = None
        self._reason: str | None = None
        self._next_hook = 0

    def run(self, prepare: Callable[[], Callable[[], T]]) -> T:
        """Calls what `prepare` returns, behind the fence. The program's variables are as they were afterwards."""
        if reason := surroundings.obstacle_to_lending():
            raise UnrehearsableError(reason)
        # Python would print that a generator was stopped while it was being closed.
        with (
            surroundings.undisturbed(),
            surroundings.same_function_modes(),
            assigned(sys, unraisablehook=type),
            assigned(RemovableHandle, next_id=max(RemovableHandle.next_id, self._next_hook)),
        ):
            try:
                self.variables.lend_again()
                result = contextvars.copy_context().run(self._watched, prepare())
            except BaseException as error:
                swallowed("rehearsing the original")
                self._reason = self._reason or f"raises {type(error).__name__} when it is run on copies"
            finally:
                self.variables.put_back()
                self._next_hook = RemovableHandle.next_id
        if self._reason:
            raise UnrehearsableError(self._reason)
        return result

    def _watched(self, function: Callable[[], T]) -> T:
        saving = nullcontext() if self._keeps_activations else torch.autograd.graph.saved_tensors_hooks(type, type)
        with saving, torch._C._PreserveDispatchKeyGuard(), VettedOps(self.tensors, self._stop, _Paused):
            try:
                sys.settrace(self._rearm)
                sys.setprofile(self._event)
                try:
                    return function()
                finally:
                    self._close_generators()
            finally:
                sys.settrace(None)
                sys.setprofile(None)

    def _close_generators(self) -> None:
        """Ends those that are left half way, whose `finally` blocks would otherwise run outside the fence."""
        frames, self._generators = self._generators, set()
        for frame in frames:
            frame.clear()
        if self._generators:  # Only one that was still open has run again.
            self._reason = self._reason or "leaves a generator half way"

    def _stop(self, reason: str) -> NoReturn:
        self._reason = self._reason or reason
        raise Stopped(reason)

    def _rearm(self, frame: FrameType, event: str, arg: Any) -> Any:
        """Python drops a profile function that has raised, but `finally` blocks must be fenced in too."""
        frame.f_trace_lines = False
        if self._reason and sys.getprofile() is None:
            sys.setprofile(self._event)
        return self._rearm

    def _event(self, frame: FrameType, event: str, function: Any) -> None:
        try:
            if self._setting_up:
                self._setting_up = None if event == "return" and frame is self._setting_up else self._setting_up
            elif event == "call" and self._is_set_up(frame):
                self._setting_up = frame
            elif event == "call":
                self._entering(frame)
            elif (
                event == "c_call" and (whom := self._owners.get(frame.f_code, Owner.TORCHBLAME)) is not Owner.TORCHBLAME
            ):
                self._calling(function, whom, frame.f_code.co_name)
        except Exception:
            swallowed("copying what a function can reach")
            self._stop("can reach an object that cannot be copied")

    def _is_set_up(self, frame: FrameType) -> bool:
        """Whether torch is loading something of its own on first use, which must not be stopped half way."""
        code = frame.f_code
        is_loading = code.co_filename.startswith("<frozen importlib") or code.co_name == "lazy_load_decompositions"
        while is_loading and (frame.f_code is code or frame.f_code.co_name == "_handle_fromlist") and frame.f_back:
            frame = frame.f_back
        return is_loading and self._owners.get(frame.f_code) is Owner.TORCH

    def _entering(self, frame: FrameType) -> None:
        code = frame.f_code
        if (whom := self._owners.get(code)) is None:
            whom, module = harmless.whose_code(code, frame.f_globals), frame.f_globals.get("__name__", "")
            if whom in (Owner.TORCH, Owner.PYTHON) and not harmless.may_enter(code, module, whom):
                self._stop(f"calls {module}.{code.co_name}")
            self._owners[code] = whom
            self.names.update(code.co_names, (each for each in code.co_consts if type(each) is str))
        if code is random.Random.seed.__code__ and frame.f_locals["a"] is None:
            self._stop("seeds a generator from the system")
        if code.co_name in _ASKS and whom is Owner.TORCH:
            self._note_asker(frame)
        if code.co_flags & inspect.CO_GENERATOR and not harmless.is_trusted(whom) and code.co_name != "<genexpr>":
            self._generators.add(frame)
        self.variables.entering(frame, whom)

    def _note_asker(self, frame: FrameType) -> None:
        while frame.f_code.co_name.endswith("compiling") and frame.f_back:
            frame = frame.f_back
        self.asked_if_compiling.add(self._owners.get(frame.f_code, Owner.TORCHBLAME))

    def _calling(self, function: Any, whom: Owner, caller: str) -> None:
        name = function.__name__
        if name in ("run_backward", "_saved_tensors_hooks_disable") and not self._keeps_activations:
            self.needs_activations = True
            self._stop("takes gradients")
        if name == "run_backward":
            if self.tensors.has_unseen_backward:
                self._stop("runs a backward pass through hooks or earlier results")
        elif not self._may_call(function, whom, caller):
            self._stop(f"calls {native_name(function)}")
        if function in (id, hash) and not harmless.is_trusted(whom) and caller != "__hash__":
            self.has_used_addresses = True
        if name == "tolist":
            self.tensors.note([function.__self__], ())
            self.tensors.has_read_values = True

    def _may_call(self, function: Any, whom: Owner, caller: str) -> bool:
        if whom is Owner.TORCH and (self._reason or caller == "__exit__") and harmless.is_cleaning_up(function):
            return True
        if whom is Owner.PYTHON and function is compile:  # `typing` reads an annotation.
            return True
        tells_copies_apart = whom is Owner.USER and function in (id, sys._getframe)
        return harmless.is_harmless(function) and not tells_copies_apart
