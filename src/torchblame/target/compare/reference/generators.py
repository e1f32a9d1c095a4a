"""Python's and NumPy's global generators, from which a custom op may draw when it is run once more."""

import pickle
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torchblame.target.compare.original.surroundings import has_other_threads


@contextmanager
def kept_generators() -> Iterator[None]:
    """Takes back what the block draws, unless another thread may have drawn too and would get its numbers twice."""
    numpy = sys.modules.get("numpy.random")
    before = _states(numpy)
    try:
        yield
    finally:
        if _states(numpy) != before and not has_other_threads():
            random.setstate(before[0])
            if numpy:
                numpy.set_state(pickle.loads(before[1]))


def draws_in_python(action: Callable[[], object]) -> bool:
    """Runs the action, and says whether either generator moved meanwhile."""
    numpy = sys.modules.get("numpy.random")
    before = _states(numpy)
    action()
    return _states(numpy) != before


def _states(numpy: Any) -> tuple[Any, bytes]:
    return random.getstate(), pickle.dumps(numpy and numpy.get_state(legacy=False))
