"""The inputs of a call as they were, from which any number of faithful copies can be made."""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from torchblame.target.compare.copies import wrappers
from torchblame.target.compare.copies.blocks import StorageBlock, UncopyableError
from torchblame.target.compare.copies.heap import same_memory
from torchblame.target.compare.copies.widening import Widened

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_LARGE_CALL = 8 << 20
"""Inputs that take fewer bytes than this in all are simply copied."""
_LARGE_BLOCK = 32 << 10


def is_plain(tensor: Any) -> bool:
    """Whether the tensor is one strided block of numbers, and no more than that."""
    return (
        type(tensor) in _PLAIN
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def is_pinned(tensor: Any) -> bool:
    return bool(tensor.is_cpu and is_plain(tensor) and tensor.is_pinned())


def plain_parts(tensor: Any) -> list[Any]:
    """Returns the plain tensors that this one consists of."""
    if is_plain(tensor):
        return [] if tensor._is_zerotensor() else [tensor]
    apart = wrappers.take_apart(tensor)
    return [part for inner in apart[0].values() for part in plain_parts(inner)] if apart else []


def are_large(tensors: Iterable[Any]) -> bool:
    """Whether these take so much memory that a snapshot should borrow those that are not written to."""
    return sum(part.untyped_storage().nbytes() for tensor in tensors for part in plain_parts(tensor)) > _LARGE_CALL


def _is_freed(tensor: Any) -> bool:
    """Whether the storage has shrunk under the tensor, as FSDP makes it."""
    room = tensor.untyped_storage().nbytes()
    if room == tensor.nbytes and not tensor.storage_offset() and tensor.is_contiguous():  # As for most parameters.
        return False
    memory = memory_of(tensor)
    return memory is not None and memory[2] > room


def memory_of(tensor: Any) -> tuple[int, int, int] | None:
    """Returns the identity of the tensor's storage, and the start and end of its bytes there. None if it has none."""
    if tensor.numel() == 0 or tensor._is_zerotensor():
        return None
    if tensor.is_contiguous():
        span = tensor.numel()
    else:
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.storage_offset() * tensor.element_size()
    return tensor.untyped_storage()._cdata, start, start + span * tensor.element_size()


def same_bits(a: Any, b: Any) -> bool:
    """Whether two plain tensors are equal, by a quick test that may say no to equal ones."""
    return is_plain(a) and is_plain(b) and _same_plain_bits(a, b)


def _same_plain_bits(a: Any, b: Any) -> bool:
    if a._is_zerotensor() or b._is_zerotensor():
        return bool(torch.equal(a, b))
    if a.is_contiguous() and b.is_contiguous():
        return same_memory(a, b)
    same_place = (a.data_ptr(), a.shape, a.stride()) == (b.data_ptr(), b.shape, b.stride())
    return same_place or bool(torch.equal(a, b))


def holds_the_same(a: Any, b: Any) -> bool:
    """Whether `same_bits` holds for all parts of two tensors of any kind. False if their memory was freed."""
    pairs = zip(plain_parts(a), plain_parts(b), strict=False)
    return all(not (_is_freed(one) or _is_freed(other)) and _same_plain_bits(one, other) for one, other in pairs)


def version_of(tensor: Any) -> int | None:
    """Returns the version counter, or None for an inference tensor, which has none."""
    return None if tensor.is_inference() else int(tensor._version)


def is_tracked(tensor: Any) -> bool:
    """Whether gradients flow to the tensor. A view taken under no_grad has `requires_grad`, although none do."""
    untracked_view = tensor.grad_fn is None and tensor._is_view() and tensor._base.requires_grad
    return bool(tensor.requires_grad and not untracked_view)


class _PlainMeta:
    """The metadata of a plain tensor."""

    def __init__(self, tensor: Any) -> None:
        self.block: int | None = None
        self.dtype, self.device = tensor.dtype, tensor.device
        self.geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
        self.zero, self.conjugate, self.negative = tensor._is_zerotensor(), tensor.is_conj(), tensor.is_neg()
        self.requires_grad, self.leaf = tensor.requires_grad, tensor.is_leaf
        self.ragged_size = wrappers.ragged_size(tensor)

    def over(self, storage: Any, dtype: Any, shift: int = 0, device: Any = None) -> Any:
        """Builds the tensor on `storage`, which leaves out the first `shift` bytes of the program's."""
        (offset, shape, strides), device = self.geometry, device or self.device
        if self.zero:
            return torch._efficientzerotensor(shape, dtype=dtype, device=device)
        if storage is None:
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)
        offset -= shift // self.dtype.itemsize
        tensor = torch.empty(0, dtype=dtype, device=device).set_(storage, offset, shape, strides)
        if self.conjugate or self.negative:
            torch._C._set_conj(tensor, self.conjugate)
            torch._C._set_neg(tensor, self.negative)
        wrappers.set_ragged_size(tensor, self.ragged_size)
        return tensor


class _CompositeMeta:
    """The metadata of a wrapper subclass or a sparse tensor: that of its inner tensors, and how to assemble them."""

    def __init__(self, tensor: Any, inner: list["_Meta"], build: wrappers.Build) -> None:
        self.inner, self.build = inner, build
        self.requires_grad, self.leaf = tensor.requires_grad, tensor.is_leaf


_Meta = _PlainMeta | _CompositeMeta


class _NonLeaf(torch.autograd.Function):
    """Gives a leaf's memory a history, so that it may be written to like the computed tensor that it stands for."""

    @staticmethod
    def forward(ctx: Any, leaf: Any, make: Callable[[], Any]) -> Any:
        ctx.set_materialize_grads(False)
        return make()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return gradient, None


class Snapshot:
    def __init__(
        self,
        tensors: Sequence[Any],
        *,
        whole_storage: bool,
        true_offsets: bool = False,
        read_only: Collection[int] = (),
        cautious: bool = False,
    ) -> None:
        """Saves the tensors. Unless `whole_storage`, only the bytes that they cover: a batch may view a data set.

        Large inputs whose places are in `read_only` are borrowed. If `cautious`, they are copied until `settle`.
        """
        if torch.autograd.forward_ad._current_level >= 0:
            raise UncopyableError("dual Tensor")
        seen: dict[int, tuple[Any, _Meta]] = {}
        self._forms = [_form_of(tensor, seen) for tensor in tensors]
        self.dtypes = {tensor.dtype for tensor, _ in seen.values()}
        self.has_parts = any(isinstance(form, _CompositeMeta) for form in self._forms)
        written = {each for i, form in enumerate(self._forms) if i not in read_only for each in _plain_forms(form)}
        self._blocks: list[StorageBlock] = []
        unwritten = set()
        for storage, spans in _by_storage(seen.values()):
            may_write = any(form in written for _, _, form in spans)
            # Compiled code that writes to one of several views of a storage finds the others by their offsets.
            pinned = whole_storage or true_offsets or (may_write and len(spans) > 1)
            for start, end, forms in _clusters(spans, joined=pinned):
                start, end = (0, storage.nbytes()) if whole_storage else (start, end)
                for form in forms:
                    form.block = len(self._blocks)
                self._blocks.append(StorageBlock(storage, start, end, true_offset=pinned))
                if not may_write:
                    unwritten.add(self._blocks[-1])
        self.nbytes = sum(block.size for block in self._blocks)
        self.is_large = self.nbytes > _LARGE_CALL
        for block in self._blocks:
            borrowable = self.is_large and block in unwritten and block.size >= _LARGE_BLOCK
            if borrowable and not cautious:
                block.borrow()
            else:
                block.keep(for_now=borrowable)

    def settle(self) -> None:
        """Gives up the copies that were made out of caution, where the call has left the inputs alone."""
        for block in self._blocks:
            block.settle()

    def changed(self) -> list[int]:
        """Returns the indices of the borrowed inputs that have been overwritten. Their old numbers are lost."""
        blocks = {index for index, block in enumerate(self._blocks) if block.has_changed()}
        if not blocks:
            return []
        return [i for i, form in enumerate(self._forms) if any(each.block in blocks for each in _plain_forms(form))]

    def private(self) -> "Snapshot":
        """Returns a snapshot that borrows from one copy of its own, which is safe to lend to compiled code."""
        other = copy.copy(self)
        other._blocks = [block.private() for block in self._blocks]
        return other

    def copies(
        self,
        *,
        wide: bool = False,
        floats: Any = torch.float64,
        device: Any = None,
        lend: bool = False,
        places: dict[int, Any] | None = None,
    ) -> tuple[list[Any], list[Any]]:
        """Returns copies, in `floats` if `wide` and on any `device`, and for each its gradient's leaf, or None.

        With `lend`, borrowed inputs lie in the program's own memory. That is only for code known not to write to them.
        Copies that are made with the same dict of `places` lie at the same addresses.
        """
        storages: dict[int, tuple[Any, Any]] = {}

        def plain(form: _PlainMeta) -> Any:
            dtype = wrappers.widened(form.dtype, floats) if wide else form.dtype
            if form.block is None:
                return form.over(None, dtype, device=device)
            block = self._blocks[form.block]
            if lend and block.is_borrowed and not device:
                if not (wide and (dtype.is_floating_point or dtype.is_complex)):
                    return form.over(block.lend(), dtype, block.origin)
                if dtype.is_floating_point and not (self.has_parts or form.negative):
                    return Widened(form.over(block.lend(), form.dtype, block.origin), dtype)
            if form.block not in storages:
                storage = block.copy(form.dtype, dtype, device)
                if places is not None and places.setdefault(form.block, storage) is not storage:
                    storage = places[form.block].copy_(storage)
                storages[form.block] = storage, form.dtype
            storage, read_as = storages[form.block]
            if wide and read_as is not form.dtype:
                raise UncopyableError("two inputs read the same memory as different dtypes")
            return form.over(storage, dtype, block.origin + block.shift, device)

        made: dict[_Meta, tuple[Any, Any]] = {}
        pairs = [_make(form, plain, wide, made) for form in self._forms]
        return [tensor for tensor, _ in pairs], [leaf for _, leaf in pairs]

    def restore(self, tensors: Sequence[Any]) -> None:
        """Undoes what a call wrote to the tensors that this was taken of, except to those that `changed` gives."""
        for tensor, form in _plain_pairs(tensors, self._forms):
            if form.block is not None:
                self._blocks[form.block].restore(tensor.untyped_storage())


_Span = tuple[int, int, _PlainMeta]


def _by_storage(described: Iterable[tuple[Any, _Meta]]) -> Iterable[tuple[Any, list[_Span]]]:
    storages: dict[int, tuple[Any, list[_Span]]] = {}
    for tensor, form in described:
        if isinstance(form, _PlainMeta) and (memory := memory_of(tensor)):
            key, start, end = memory
            storage, spans = storages.setdefault(key, (tensor.untyped_storage(), []))
            if end > storage.nbytes():
                raise UncopyableError(f"{type(tensor).__name__} whose memory was freed")
            spans.append((start, end, form))
    return storages.values()


def _clusters(spans: list[_Span], *, joined: bool) -> list[tuple[int, int, list[_PlainMeta]]]:
    """Merges the overlapping spans of one storage, or all of them if `joined`."""
    found: list[tuple[int, int, list[_PlainMeta]]] = []
    for start, end, form in sorted(spans, key=lambda span: span[0]):
        if found and (joined or start < found[-1][1]):
            low, high, forms = found[-1]
            forms.append(form)
            found[-1] = low, max(high, end), forms
        else:
            found.append((start, end, [form]))
    return found


def _plain_forms(form: _Meta) -> list[_PlainMeta]:
    return [form] if isinstance(form, _PlainMeta) else [each for inner in form.inner for each in _plain_forms(inner)]


def _form_of(tensor: Any, seen: dict[int, tuple[Any, _Meta]]) -> _Meta:
    if id(tensor) not in seen:
        if is_plain(tensor):
            seen[id(tensor)] = tensor, _PlainMeta(tensor)
        elif apart := wrappers.take_apart(tensor):
            inner, build = apart
            seen[id(tensor)] = tensor, _CompositeMeta(tensor, [_form_of(each, seen) for each in inner.values()], build)
        else:
            raise UncopyableError(wrappers.type_name(tensor))
    return seen[id(tensor)][1]


def _make(
    form: _Meta, plain: Callable[[_PlainMeta], Any], wide: bool, made: dict[Any, tuple[Any, Any]]
) -> tuple[Any, Any]:
    """Returns a tensor with this metadata, and the leaf that gets its gradient."""
    if form not in made:
        if isinstance(form, _PlainMeta):
            make = partial(plain, form)
        else:
            make = partial(form.build, [_make(each, plain, wide, made)[0] for each in form.inner], wide)
        tensor = make()
        leaf = tensor.requires_grad_() if form.requires_grad else None
        if not form.leaf:
            with torch.enable_grad():
                tensor = _NonLeaf.apply(leaf, make)
        made[form] = tensor, leaf
    return made[form]


def _plain_pairs(tensors: Sequence[Any], forms: Sequence[_Meta]) -> Iterator[tuple[Any, _PlainMeta]]:
    for tensor, form in zip(tensors, forms, strict=True):
        if isinstance(form, _PlainMeta):
            yield tensor, form
        elif apart := wrappers.take_apart(tensor):
            # A jagged tensor may have cached more by now.
            yield from _plain_pairs(list(apart[0].values())[: len(form.inner)], form.inner)
