"""The bytes of one storage that a call's inputs cover: copied, or borrowed from the program under a fingerprint."""

from typing import Any

import torch

from torchblame.target.compare.copies.heap import allocate_bytes, same_memory

_ALIGNMENT = 512
_FAR = 64 << 10
_ROW = 8 * 509


class UncopyableError(Exception):
    """An input cannot be copied. The message names its kind."""


class StorageBlock:
    """A byte range of one storage. It only refers to the program's memory until `keep` or `borrow` is called."""

    def __init__(self, storage: Any, start: int, end: int, *, true_offset: bool) -> None:
        self.start, self.size = start, end - start
        self.shift = 0 if true_offset or start < _FAR else start - start % _ALIGNMENT
        """How many bytes earlier the block lies in a copy, which then need not make room for all before it."""
        self.origin = 0
        """Where in the program's storage the one that this block borrows from begins."""
        self._source, self._device = storage, storage.device
        self._pinned = torch.cuda.is_initialized() and storage.device.type == "cpu" and storage.is_pinned()
        """A kernel can read the host's memory only if that is pinned."""
        self._data: Any = None
        self._fingerprint: Any = None

    @property
    def is_borrowed(self) -> bool:
        return self._data is None

    def keep(self, *, for_now: bool = False) -> None:
        """Copies the bytes. A copy made `for_now` is given up by `settle`, unless it is needed."""
        self._data = allocate_bytes(self.size, self._device).copy_(self._bytes())
        if not for_now:
            self._source = None

    def borrow(self) -> None:
        self._fingerprint = _fingerprint(self._bytes())

    def settle(self) -> None:
        if self._data is not None and self._source is not None:
            if self._is_there() and same_memory(self._data, self._in(self._source)):
                self._data = None
                self.borrow()
            else:
                self._source = None

    def has_changed(self) -> bool:
        """Whether borrowed bytes have been written to or freed."""
        if self._fingerprint is None:
            return False
        return not (self._is_there() and torch.equal(self._fingerprint, _fingerprint(self._bytes())))

    def lend(self) -> Any:
        """Returns the storage that holds the borrowed bytes."""
        return self._bytes().untyped_storage()

    def private(self) -> "StorageBlock":
        """Returns a block that borrows from a copy of its own, and not from the program."""
        if not self.is_borrowed:
            return self
        block = StorageBlock(self.copy(torch.uint8, torch.uint8), 0, self.size, true_offset=True)
        block.start, block.origin = self.start - self.shift, self.origin + self.shift
        return block

    def copy(self, dtype: Any, wanted: Any, device: Any = None) -> Any:
        """Returns a new storage with these numbers, converted from `dtype` to `wanted`, and moved to any `device`."""
        if wanted is dtype:  # The block may hold several dtypes, so it is copied byte by byte.
            dtype = wanted = torch.uint8
        start, size = (each // dtype.itemsize * wanted.itemsize for each in (self.start - self.shift, self.size))
        room = allocate_bytes(start + size, device or self._device, pinned=self._pinned)
        room[start:].view(wanted).copy_((self._bytes().to(device) if device else self._bytes()).view(dtype))
        return room.untyped_storage()

    def restore(self, storage: Any) -> None:
        if not self.is_borrowed:
            self._in(storage).copy_(self._data)

    def _is_there(self) -> bool:
        try:
            return bool(self._source.nbytes() >= self.start + self.size and self._source.data_ptr())
        except RuntimeError:  # CUDA graphs forbid the use of an output that they have reused.
            return False

    def _bytes(self) -> Any:
        if self._data is not None:
            return self._data
        if not self._is_there():
            raise UncopyableError("Tensor whose memory was freed")
        return self._in(self._source)

    def _in(self, storage: Any) -> Any:
        return torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage, self.start, (self.size,), (1,))


def _fingerprint(raw: Any) -> Any:
    """Returns the column sums of the bytes, read as rows of words, and the bytes left over at both ends.

    The rows have a prime length, so moved numbers show, and an odd count, so flipped signs do not cancel.
    """
    first = min(-raw.storage_offset() % 8, len(raw))
    rows = max(((len(raw) - first) // _ROW - 1) | 1, 0)
    last = first + rows * _ROW
    if not rows:
        return raw.clone()
    sums = raw[first:last].view(torch.int64).view(rows, -1).sum(0)
    return torch.cat([raw[:first], sums.view(torch.uint8), raw[last:]])
