"""The state around a call that decides its result: grad mode, autocast and the random generators."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from torchblame.target.compare.reference import cuda_graphs

Function = TypeVar("Function", bound=Callable[..., Any])
_for_life = ExitStack()


def _accelerator() -> Any:
    """Returns the accelerator's type, or None until the program has initialised it."""
    device = torch._C._get_accelerator()
    started = getattr(getattr(torch, device.type, None), "is_initialized", None)
    return device.type if device.type != "cpu" and (started is None or started()) else None


@dataclass(frozen=True)
class RandomState:
    states: dict[Any, Any]
    """The generator state of each device. The key of the CPU is None."""

    @classmethod
    def of(cls, devices: frozenset[Any]) -> "RandomState":
        states = {device: torch.get_device_module(device).get_rng_state(device) for device in devices}
        return cls({None: torch.get_rng_state(), **states})

    def restore(self) -> None:
        for device, state in self.states.items():
            if device is None:
                torch.set_rng_state(state)
            else:
                torch.get_device_module(device).set_rng_state(state, device)

    def seed(self, seed: int) -> None:
        """Seeds the generators that this is the state of, and no others."""
        states = {device: torch.Generator(device or "cpu").manual_seed(seed).get_state() for device in self.states}
        RandomState(states).restore()

    def has_moved(self) -> bool:
        now = RandomState.of(frozenset(self.states) - {None})
        return not all(torch.equal(state, now.states[device]) for device, state in self.states.items())


def accelerators_of(tensors: list[Any]) -> frozenset[Any]:
    """Returns the devices, beside the CPU, whose generators a call on these tensors may draw from."""
    devices = {tensor.device for tensor in tensors if not tensor.is_cpu}
    if kind := _accelerator():
        devices.add(torch.device(kind, torch.accelerator.current_device_index()))
    return frozenset(devices)


@dataclass(frozen=True)
class Ambient:
    devices: frozenset[Any]
    grad: bool
    autocast: dict[str, tuple[bool, Any]]
    random: RandomState
    inference: bool
    subclass_functions: bool = True
    """Whether `__torch_function__` of subclasses is on. Dynamo turns it off around a graph into which it traced it."""

    @classmethod
    def now(cls, devices: frozenset[Any]) -> "Ambient":
        kinds = {"cpu", *(device.type for device in devices if torch.amp.is_autocast_available(device.type))}
        autocast = {kind: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in kinds}
        grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        return cls(devices, grad, autocast, RandomState.of(devices), inference, torch._C._is_torch_function_enabled())

    @property
    def autocast_dtypes(self) -> set[Any]:
        return {dtype for enabled, dtype in self.autocast.values() if enabled}

    def adopt(self) -> None:
        """Makes this the state of the calling thread, for good."""
        if self.inference:
            _for_life.enter_context(torch.inference_mode())
        self._restore()

    def _restore(self) -> None:
        torch._C._set_grad_enabled(self.grad)
        for kind, (enabled, dtype) in self.autocast.items():
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)
        self.random.restore()

    @contextmanager
    def again(self) -> Iterator[None]:
        """Brings this state back for a while. The program finds its own state afterwards, whatever ran."""
        with ExitStack() as stack:
            stack.callback(Ambient.now(self.devices)._restore)
            # The cache would keep the casts of our copies until the program leaves autocast.
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            stack.callback(_unwind_autocast, torch.autocast_increment_nesting() - 1)
            if torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(False))
            # Checkpointing around the call counts the tensors that are saved, and must not see ours.
            if torch._C._autograd._top_saved_tensors_default_hooks(True):
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved))
            if not self.subclass_functions:
                stack.enter_context(torch._C.DisableTorchFunctionSubclass())
            # A backward of ours then stays on this thread, and picks up no task of the program's backward around it.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(cuda_graphs.bypassed())
            self._restore()
            yield


def _unwind_autocast(depth: int) -> None:
    """A graph that raises inside an autocast block never leaves it."""
    while torch.autocast_decrement_nesting() > depth:
        pass


def never_traced(function: Function) -> Function:
    """Keeps Dynamo from compiling this function's own frame when the program calls it from compiled code."""
    torch._dynamo.eval_frame.skip_code(function.__code__)
    return function
