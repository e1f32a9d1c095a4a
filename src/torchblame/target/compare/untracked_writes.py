"""Notices inputs that the program changes between a call and its backward without autograd knowing, as by `.data`.

The compiled backward then reads other numbers than an eager one on copies, and neither is wrong.
"""

import weakref
from collections.abc import Sequence
from typing import Any

from torchblame.target.compare.copies.snapshots import holds_the_same, version_of


class UntrackedWrites:
    def __init__(self, inputs: Sequence[Any], references: Sequence[Any]) -> None:
        """Takes the inputs as the program's call left them, and as the eager run left its own."""
        self._watched = [
            (weakref.ref(tensor), version_of(tensor), reference)
            for tensor, reference in zip(inputs, references, strict=True)
            if holds_the_same(tensor, reference)
        ]
        self.happened = False

    def look(self) -> None:
        """Checks for such writes, as the backward starts. If autograd saw a write and allows it, nothing was saved."""
        watched, self._watched = self._watched, []
        self.happened = any(
            (tensor := ref()) is not None and version_of(tensor) == version and not holds_the_same(tensor, reference)
            for ref, version, reference in watched
        )
