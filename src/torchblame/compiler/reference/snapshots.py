"""The inputs of a call as they were, from which any number of faithful copies can be made."""

import ctypes
import mmap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from torchblame.compiler.reference import wrappers
from torchblame.compiler.reference.wrappers import widened

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_memcmp = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcmp", ctypes.CDLL(None))
)
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)
_LARGE = 4 << 20


class UncopyableError(Exception):
    """Its text names the kind of input."""


def is_plain(tensor: Any) -> bool:
    """Whether the tensor is one strided block of numbers, and no more than that."""
    return (
        type(tensor) in _PLAIN
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def memory_of(tensor: Any) -> tuple[int, int, int] | None:
    """The tensor's storage, and the bytes in it from its first element to the end of its last."""
    if tensor.numel() == 0 or tensor._is_zerotensor():
        return None
    if tensor.is_contiguous():
        span = tensor.numel()
    else:
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.storage_offset() * tensor.element_size()
    return tensor.untyped_storage()._cdata, start, start + span * tensor.element_size()


def same_bits(a: Any, b: Any) -> bool:
    """A quick test for the many inputs that a call leaves alone. It may say no to tensors that are equal."""
    if not (is_plain(a) and is_plain(b)):
        return False
    if not (a.is_cpu and a.is_contiguous() and b.is_contiguous()) or a._is_zerotensor() or b._is_zerotensor():
        return bool(torch.equal(a, b))
    return a.nbytes == b.nbytes and (not a.nbytes or _memcmp(a.data_ptr(), b.data_ptr(), a.nbytes) == 0)


def version_of(tensor: Any) -> int | None:
    """It moves with every write. Tensors made in inference mode keep no such count."""
    return None if tensor.is_inference() else int(tensor._version)


def is_tracked(tensor: Any) -> bool:
    """`requires_grad`, except for a view taken under no_grad, which claims it although no gradient passes."""
    untracked_view = tensor.grad_fn is None and tensor._is_view() and tensor._base.requires_grad
    return bool(tensor.requires_grad and not untracked_view)


@dataclass(frozen=True)
class _Block:
    """The part of one storage that the inputs cover."""

    data: Any
    start: int

    def copy(self, dtype: Any, wanted: Any) -> Any:
        is_widened = wanted is not dtype
        start = self.start // dtype.itemsize * wanted.itemsize if is_widened else self.start
        size = len(self.data) // dtype.itemsize * wanted.itemsize if is_widened else len(self.data)
        room = _room(start + size, self.data.device)
        if is_widened:
            room[start:].view(wanted).copy_(self.data.view(dtype))
        else:
            room[start:].copy_(self.data)
        return room.untyped_storage()


class _Form:
    """All that there is to a tensor but its numbers."""

    def __init__(self, tensor: Any, storage: int | None) -> None:
        self.storage = storage
        self.dtype, self.device = tensor.dtype, tensor.device
        self.geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
        self.zero, self.conjugate, self.negative = tensor._is_zerotensor(), tensor.is_conj(), tensor.is_neg()
        self.requires_grad, self.leaf = tensor.requires_grad, tensor.is_leaf
        self.ragged_size = wrappers.ragged_size(tensor)

    def over(self, storage: Any, dtype: Any) -> Any:
        _, shape, strides = self.geometry
        if self.zero:
            return torch._efficientzerotensor(shape, dtype=dtype, device=self.device)
        if storage is None:
            return torch.empty_strided(shape, strides, dtype=dtype, device=self.device)
        tensor = torch.empty(0, dtype=dtype, device=self.device).set_(storage, *self.geometry)
        if self.conjugate or self.negative:
            torch._C._set_conj(tensor, self.conjugate)
            torch._C._set_neg(tensor, self.negative)
        wrappers.set_ragged_size(tensor, self.ragged_size)
        return tensor


class _Composite:
    """A wrapper subclass or a sparse tensor: the forms of the tensors inside it, and how to put them together."""

    def __init__(self, tensor: Any, inner: list["_Form | _Composite"], build: wrappers.Build) -> None:
        self.inner, self.build = inner, build
        self.requires_grad, self.leaf = tensor.requires_grad, tensor.is_leaf


class _Computed(torch.autograd.Function):
    """Gives a leaf's memory a history, so that it may be written to like the computed tensor that it stands for."""

    @staticmethod
    def forward(ctx: Any, leaf: Any, make: Callable[[], Any]) -> Any:
        ctx.set_materialize_grads(False)
        return make()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return gradient, None


class Snapshot:
    def __init__(self, tensors: Sequence[Any], *, whole_storage: bool) -> None:
        """Unless `whole_storage`, memory that no input covers is left out: a batch may be a view of a data set."""
        if torch.autograd.forward_ad._current_level >= 0:
            raise UncopyableError("dual Tensor")
        seen: dict[int, tuple[Any, _Form | _Composite]] = {}
        self._forms = [_form_of(tensor, seen) for tensor in tensors]
        self.dtypes = {tensor.dtype for tensor, _ in seen.values()}
        self.has_parts = any(isinstance(form, _Composite) for form in self._forms)
        covered: dict[int, tuple[Any, int, int]] = {}
        for tensor, form in seen.values():
            if isinstance(form, _Form) and (memory := memory_of(tensor)):
                key, start, end = memory
                if end > (size := tensor.untyped_storage().nbytes()):
                    raise UncopyableError(f"{type(tensor).__name__} whose memory was freed")
                _, low, high = covered.get(key, (tensor, start, end))
                covered[key] = (tensor, 0, size) if whole_storage else (tensor, min(low, start), max(high, end))
        self._blocks = {key: _Block(_bytes(*place), place[1]) for key, place in covered.items()}

    def copies(self, *, wide: bool = False) -> tuple[list[Any], list[Any]]:
        """The copies, in float64 if `wide`, and for each the leaf that gets its gradient, or None."""
        storages: dict[int | None, tuple[Any, Any]] = {}

        def plain(form: _Form) -> Any:
            dtype = widened(form.dtype) if wide else form.dtype
            if form.storage is not None and form.storage not in storages:
                storages[form.storage] = self._blocks[form.storage].copy(form.dtype, dtype), form.dtype
            storage, read_as = storages.get(form.storage, (None, form.dtype))
            if wide and read_as is not form.dtype:
                raise UncopyableError("two inputs read the same memory as different dtypes")
            return form.over(storage, dtype)

        made: dict[_Form | _Composite, tuple[Any, Any]] = {}
        pairs = [_make(form, plain, wide, made) for form in self._forms]
        return [tensor for tensor, _ in pairs], [leaf for _, leaf in pairs]

    def restore(self, tensors: Sequence[Any]) -> None:
        """Undoes what a call wrote to the tensors that this was taken of, so that it can be made again."""
        for tensor, form in _plain_pairs(tensors, self._forms):
            if form.storage is not None:
                block = self._blocks[form.storage]
                raw = torch.empty(0, dtype=torch.uint8, device=tensor.device)
                raw.set_(tensor.untyped_storage(), block.start, (len(block.data),), (1,)).copy_(block.data)


def _form_of(tensor: Any, seen: dict[int, tuple[Any, _Form | _Composite]]) -> _Form | _Composite:
    if id(tensor) not in seen:
        if is_plain(tensor):
            memory = memory_of(tensor)
            seen[id(tensor)] = tensor, _Form(tensor, memory[0] if memory else None)
        elif apart := wrappers.take_apart(tensor):
            inner, build = apart
            seen[id(tensor)] = tensor, _Composite(tensor, [_form_of(each, seen) for each in inner.values()], build)
        else:
            raise UncopyableError(wrappers.type_name(tensor))
    return seen[id(tensor)][1]


def _make(
    form: _Form | _Composite, plain: Callable[[_Form], Any], wide: bool, made: dict[Any, tuple[Any, Any]]
) -> tuple[Any, Any]:
    """A tensor of this form, and the leaf that gets its gradient."""
    if form not in made:
        if isinstance(form, _Form):
            make = partial(plain, form)
        else:
            make = partial(form.build, [_make(each, plain, wide, made)[0] for each in form.inner], wide)
        tensor = make()
        leaf = tensor.requires_grad_() if form.requires_grad else None
        if not form.leaf:
            with torch.enable_grad():
                tensor = _Computed.apply(leaf, make)
        made[form] = tensor, leaf
    return made[form]


def _plain_pairs(tensors: Sequence[Any], forms: Sequence[_Form | _Composite]) -> Iterator[tuple[Any, _Form]]:
    for tensor, form in zip(tensors, forms, strict=True):
        if isinstance(form, _Form):
            yield tensor, form
        elif apart := wrappers.take_apart(tensor):
            # A jagged tensor may have cached more by now.
            yield from _plain_pairs(list(apart[0].values())[: len(form.inner)], form.inner)


def _bytes(tensor: Any, start: int, end: int) -> Any:
    raw = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return _room(end - start, tensor.device).copy_(raw.set_(tensor.untyped_storage(), start, (end - start,), (1,)))


def _room(size: int, device: Any) -> Any:
    """Most of the time of a large copy would go on faulting in small pages, so this asks for huge ones."""
    room = torch.empty(size, dtype=torch.uint8, device=device)
    if size >= _LARGE and room.is_cpu and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -room.data_ptr() % mmap.PAGESIZE
        _madvise(room.data_ptr() + skipped, size - skipped, mmap.MADV_HUGEPAGE)
    return room
