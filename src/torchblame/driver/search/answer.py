"""What one experiment says about the failure that is being chased."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import TypeVar

T = TypeVar("T")


class Answer(Enum):
    PASSES = "passes"
    FAILS = "fails"
    """In the same way as the failure that is being chased."""
    OTHER = "fails in another way"
    VOID = "proves nothing"


Ask = Callable[[Sequence[frozenset[T]]], Sequence[Answer]]
"""Returns an answer for each set of a batch. It is free to try them at the same time."""

Narrowed = Callable[[int], None]
"""Is told how many suspects are left."""
