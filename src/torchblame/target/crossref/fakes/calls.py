"""One call of an op, and what about its arguments a fake kernel could depend on."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from torchblame.model.checks.mismatch import Skip
from torchblame.target.crossref.fakes.operators import Operator
from torchblame.target.crossref.fakes.tensors import describe, is_strided, is_subclass, map_leaves

_NUMBERS = (int, float, complex)
_CONSTANTS = (type(None), bool, str, torch.dtype, torch.layout, torch.memory_format, torch.qscheme)
_LONGEST_ARGUMENT = 200


class OpCall:
    """One call of an op, with its two cache keys. It is made for every op, so it computes nothing else up front."""

    def __init__(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.operator = operator
        self.args = args
        self.kwargs = kwargs
        self.has_data = True
        """False when an argument is a fake, functional or meta tensor, so that no real kernel will run."""
        self.obstacle: Skip | None = None
        self.family: list[Hashable] = [operator.name, *kwargs]
        """The op and its arguments, less the numbers."""
        self.numbers: list[Hashable] = []
        """Scalars and storage offsets, which a loop may change at every step."""
        self._read(args)
        self._read(tuple(kwargs.values()))

    def named_arguments(self) -> dict[str, Any]:
        return dict(zip(self.operator.arguments, self.args, strict=False)) | self.kwargs

    def inputs(self) -> "NamedInputs":
        """Describes the arguments as they are now. An in-place op may change their metadata."""
        named = {name: map_leaves(_describe_input, value) for name, value in self.named_arguments().items()}
        return NamedInputs(named, len(self.args))

    def _read(self, values: Any) -> None:
        family = self.family
        family.append(len(values))
        for value in values:
            if isinstance(value, torch.Tensor):
                self._read_tensor(value)
            elif type(value) in _NUMBERS:
                family.append(type(value).__name__)
                self.numbers.append(value)
            elif isinstance(value, _CONSTANTS):
                family.append(repr(value))
            elif isinstance(value, (list, tuple)):
                self._read(value)
            elif isinstance(value, torch.device):
                self.has_data &= value.type != "meta"
                family.append(value)
            elif isinstance(value, torch.Generator):
                family.append(torch.Generator)
            else:
                self.obstacle = self.obstacle or Skip.OPAQUE_ARGUMENT

    def _read_tensor(self, tensor: Any) -> None:
        if is_subclass(tensor):
            self.has_data &= not isinstance(tensor, (FakeTensor, FunctionalTensor))
            self.obstacle = Skip.SUBCLASS
        elif tensor.is_meta:
            self.has_data = False
        elif not is_strided(tensor):
            self.obstacle = self.obstacle or Skip.NOT_STRIDED
        else:
            self.family.append(
                (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_conj(), tensor.is_neg())
            )
            self.numbers.append(tensor.storage_offset())


def _describe_input(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return replace(describe(value), requires_grad=value.requires_grad)
    return value


@dataclass(frozen=True)
class NamedInputs:
    """The arguments of a call by name, with Metadata in place of tensors."""

    named: dict[str, Any]
    positional: int

    def __str__(self) -> str:
        texts = (f"{name}={value!r}" for name, value in self.named.items())
        return ", ".join(text if len(text) <= _LONGEST_ARGUMENT else f"{text[:_LONGEST_ARGUMENT]}…" for text in texts)
