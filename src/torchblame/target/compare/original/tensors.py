"""The tensors of a rehearsal: which it gets, which it uses, and that it writes to none of the program's."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torchblame.target.compare.copies.snapshots import is_plain, is_tracked, same_bits, version_of
from torchblame.target.compare.original.stopping import Stop
from torchblame.target.compare.reference.interception import argument
from torchblame.target.crossref.fakes.operators import is_higher_order, operator_of

_SMALL = 256 << 10
_MOST_COPIED = 256 << 20
_READ_VALUES = frozenset({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})
_UNDECLARED = ("running_mean", "running_var")
"""Batch norm writes to these, although its schema does not say so."""


def _storage_id(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


class Tensors:
    """Gives a rehearsal a tensor for each of the program's: one of `given`, a copy if it is small, or else an alias."""

    def __init__(self, given: Sequence[tuple[Any, Any]] = (), *, copies_like: type | None = None) -> None:
        """Large tensors are copied too if `copies_like` is set, but parameters only if that is their class."""
        self._given = {id(real): copy for real, copy in given}
        self._has_given, self._copies_like, self._room = bool(given), copies_like, _MOST_COPIED
        self._storages: dict[int, Any] = {}
        self._borrowed: dict[int, type] = {_storage_id(real): type(real) for real, _ in given}
        self._made: list[tuple[Any, Any, int]] = []
        self._versions: dict[int, int | None] = {}
        self._touched: set[int] = set()
        self._written: set[int] = set()
        self._refused: type | None = None
        """The class of the tensor that it was not allowed to write to."""
        self.dtypes: set[Any] = set()
        self.computed = 0
        """The bytes in the results of all ops."""
        self.has_read_values = False

    def for_(self, real: Any) -> Any:
        if id(real) in self._given:
            return self._given[id(real)]
        key = _storage_id(real)
        with torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch(), torch.inference_mode(False):
            if key not in self._storages:
                self._storages[key] = self._storage_for(real)
            made = torch.empty(0, dtype=real.dtype, device=real.device)
            made.set_(self._storages[key], real.storage_offset(), real.shape, real.stride())
            torch._C._set_conj(made, real.is_conj())
            torch._C._set_neg(made, real.is_neg())
            made.requires_grad = is_tracked(real)
        self._made.append((real, made, _storage_id(made)))
        self._versions[id(real)] = version_of(real)
        return made

    def _storage_for(self, real: Any) -> Any:
        storage = real.untyped_storage()
        is_wanted = storage.nbytes() <= _SMALL or (
            self._copies_like and type(real) in (self._copies_like, torch.Tensor)
        )
        if real.numel() and not storage.nbytes():
            raise MemoryError("the tensor's memory was freed")
        if is_wanted and not self._has_given and storage.nbytes() <= self._room:
            self._room -= storage.nbytes()
            return storage.clone()
        self._borrowed[_storage_id(real)] = type(real)
        return storage

    @property
    def needs_more_copies(self) -> bool:
        """Whether it was stopped by a write that more copies would allow."""
        return self._refused is not None and self._copies_like not in (self._refused, torch.nn.Parameter)

    def anew(self) -> "Tensors":
        """Returns tensors for another try."""
        return Tensors(copies_like=self._refused if self.needs_more_copies else self._copies_like)

    def used(self) -> list[tuple[Any, bool]]:
        """Returns the program's tensors that an op was given, and whether each was written to."""
        return [(real, key in self._written) for real, _, key in self._made if key in self._touched]

    def written_by_others(self) -> Iterator[tuple[Any, bool]]:
        """Yields the program's tensors that it left alone and that have changed since, and whether that is certain.

        A tensor shares its version with those that it was detached from, even once they have other memory.
        """
        for real, made, key in self._made:
            is_unused = key not in self._touched and _storage_id(made) == key
            if is_unused and version_of(real) != self._versions[id(real)]:
                if key in self._borrowed:
                    yield real, False
                elif not same_bits(real, made):
                    yield real, True

    @property
    def has_made_history(self) -> bool:
        """Whether one of them has been overwritten by something that requires grad."""
        return any(made.grad_fn is not None for _, made, _ in self._made)

    @property
    def has_unseen_backward(self) -> bool:
        """Whether a backward pass would do more to the program's tensors than it does to these."""
        return any(
            real.grad_fn is not None or real._backward_hooks or real._post_accumulate_grad_hooks
            for real, _, key in self._made
            if key in self._touched
        )

    def note(self, read: Iterable[Any], written: Iterable[Any]) -> bool:
        """Notes the arguments of an op. Returns whether it may run."""
        self._touched |= _storages_in(read)
        writes = _storages_in(written)
        self._written |= writes
        self._refused = next((self._borrowed[key] for key in writes if key in self._borrowed), self._refused)
        return self._refused is None


def _tensors_in(values: Iterable[Any]) -> list[Any]:
    """Returns the tensors among an op's arguments or results, which nest no deeper than a list."""
    flat = (each for value in values for each in (value if isinstance(value, (list, tuple)) else (value,)))
    return [each for each in flat if isinstance(each, torch.Tensor)]


def _storages_in(values: Iterable[Any]) -> set[int]:
    return {_storage_id(each) for each in _tensors_in(values) if is_plain(each) and not each._is_zerotensor()}


class VettedOps(TorchDispatchMode):
    """Stops at an op that would write to the program's memory, or that may do more than compute."""

    supports_higher_order_operators = True

    def __init__(self, tensors: Tensors, stop: Stop, paused: Callable[[], AbstractContextManager[None]]) -> None:
        super().__init__()
        self._tensors, self._stop, self._paused = tensors, stop, paused

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Dynamo is off already, and each call of torch's wrapper would have to pass the fence."""
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self._paused():
            tensors, kwargs = self._tensors, kwargs or {}
            if is_higher_order(op) or (written := _written_by(op)) is None:
                self._stop(f"calls the op {op}")
            if any(hasattr(kind, "__tensor_flatten__") for kind in types):
                self._stop("makes a tensor subclass")
            if not tensors.note((*args, *kwargs.values()), [argument(op, args, kwargs, name) for name in written]):
                self._stop("writes to tensors that are too large to copy")
            tensors.has_read_values |= not _READ_VALUES.isdisjoint(op.tags)
            result = op(*args, **kwargs)
            for each in _tensors_in([result]):
                if each.is_nested:  # TransformerEncoder does so only in eager, and then has zeros for padding.
                    self._stop("makes a nested tensor")
                tensors.dtypes.add(each.dtype)
                tensors.computed += 0 if op.is_view else each.numel() * each.element_size()
            return result


_writes: dict[Any, tuple[str, ...] | None] = {}


def _written_by(op: Any) -> tuple[str, ...] | None:
    """Returns the names of the arguments that the op writes to, or None if it may have other effects."""
    if op not in _writes:
        operator = operator_of(op)
        only_computes = (
            op.namespace in ("aten", "prims", "prim", "profiler") and op is not torch.ops.aten._print.default
        )
        # In inference mode a composite op comes here whole. Instance norm's statistics have the same names.
        names = tuple(name for name in operator.arguments if name in (*operator.mutated, *_UNDECLARED))
        _writes[op] = names if only_computes else None
    return _writes[op]
