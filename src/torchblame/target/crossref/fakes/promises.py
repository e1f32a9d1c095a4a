"""Runs an op on fake tensors, as the compiler does while it traces."""

import logging
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes

from torchblame.debug_log import swallowed
from torchblame.model.checks.mismatch import Skip
from torchblame.target.crossref.fakes.calls import NamedInputs
from torchblame.target.crossref.fakes.kernels import default_dispatch
from torchblame.target.crossref.fakes.operators import Operator
from torchblame.target.crossref.fakes.tensors import Metadata, describe, leaves, map_leaves
from torchblame.target.patching import assigned

_NO_FAKE = (fake_tensor.UnsupportedOperatorException, fake_tensor.UnsupportedFakeTensorException, NotImplementedError)
_NEEDS_DATA = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    GuardOnDataDependentSymNode,
)

# The context behind torch.library.get_ctx() and the warning filters belong to the process, not to a thread.
_one_at_a_time = threading.RLock()
os.register_at_fork(
    before=_one_at_a_time.acquire,
    after_in_parent=_one_at_a_time.release,
    after_in_child=_one_at_a_time._at_fork_reinit,  # type: ignore[attr-defined]
)


@dataclass(frozen=True)
class Outputs:
    """What one run of an op returned, with Metadata in place of tensors."""

    value: Any
    inputs: dict[str, Metadata]
    """The run's own input tensors, which its outputs may alias."""


@dataclass(frozen=True)
class FakeRaised:
    error: str


Promise = Outputs | FakeRaised | Skip


def outputs_of(result: Any, named_arguments: dict[str, Any]) -> Outputs:
    inputs = [pair for name, value in named_arguments.items() for pair in leaves(describe(value), name)]
    return Outputs(describe(result), {path: leaf for path, leaf in inputs if isinstance(leaf, Metadata)})


def promise_of(operator: Operator, inputs: NamedInputs) -> Promise:
    # Tracing swaps some built-in ops for others at autograd's level, so their fake run starts from the top.
    # A custom op's fake kernel is called below autograd, like its real kernel.
    with _one_at_a_time, _quietly(), _disable_current_modes(), nullcontext() if operator.custom else default_dispatch():
        mode = _new_fake_mode()
        made: dict[int, Any] = {}
        fake = partial(_fake, mode, made, operator.custom)
        named = {name: map_leaves(fake, value) for name, value in inputs.named.items()}
        pairs = list(named.items())
        args, kwargs = [value for _, value in pairs[: inputs.positional]], dict(pairs[inputs.positional :])
        try:
            with mode, enable_python_dispatcher():
                result = operator.overload(*args, **kwargs)
        except Exception as error:
            swallowed("running a fake kernel")
            first_line = str(error).strip().partition("\n")[0]
            return _skip_reason(operator, error) or FakeRaised(f"{type(error).__name__}: {first_line}")
        return outputs_of(result, named)


def _new_fake_mode() -> Any:
    # Without fallback kernels, an op that has no fake raises instead of running for real on zeros.
    mode = fake_tensor.FakeTensorMode(
        shape_env=ShapeEnv(), static_shapes=True, allow_fallback_kernels=False, allow_non_fake_inputs=True
    )
    mode.cache_enabled = False  # That cache is shared with the program's own compilations.
    return mode


def _fake(mode: Any, made: dict[int, Any], keep_requires_grad: bool, value: Any) -> Any:
    if not isinstance(value, Metadata):
        return value
    if value.identity not in made:
        storage = torch.UntypedStorage(value.memory.size if value.memory else 0, device="meta")
        meta = torch.empty(0, dtype=value.dtype, device="meta").set_(storage, value.offset, value.shape, value.strides)
        torch._C._set_conj(meta, value.conjugate)
        torch._C._set_neg(meta, value.negative)
        meta.requires_grad = keep_requires_grad and value.requires_grad
        made[value.identity] = fake_tensor.FakeTensor(mode, meta, value.device)
    return made[value.identity]


def _skip_reason(operator: Operator, error: Exception) -> Skip | None:
    """Returns why a built-in op's fake may raise: the compiler runs such ops eagerly. A custom op's may not."""
    if operator.custom:
        return None
    if isinstance(error, _NEEDS_DATA) or "meta tensor" in str(error):
        return Skip.DATA_DEPENDENT
    return Skip.NO_FAKE if isinstance(error, _NO_FAKE) else None


@contextmanager
def _quietly() -> Iterator[None]:
    """Silences warnings, which the real run has given already, and torch's log of a fake that raises."""
    with assigned(logging.getLogger(fake_tensor.__name__), disabled=True), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
