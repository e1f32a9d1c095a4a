"""Find the torch.compile decision, and the source line, that breaks your program.

The public surface is what this module exports and the documented command line. Every submodule is internal.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager

from torchblame.model.mismatch import (
    Aspect,
    Coverage,
    CrossrefResult,
    Lie,
    Mismatch,
    MismatchWarning,
    Scope,
    Seen,
    Skip,
)

__version__ = "0.1.0"

__all__ = [
    "Aspect",
    "Coverage",
    "CrossrefResult",
    "Lie",
    "Mismatch",
    "MismatchWarning",
    "Seen",
    "Skip",
    "__version__",
    "crossref",
]


def crossref(scope: Scope = "all", ignore: Iterable[object] = ()) -> AbstractContextManager[CrossrefResult]:
    """Compares every op that runs in the block with what its fake kernel promises the compiler.

        with torchblame.crossref() as result:
            model(batch).sum().backward()
        print(result)

    `scope` is "all" or "custom". `ignore` takes ops, their names, and patterns such as "mylib.*".
    Compiled functions run eagerly inside the block, unless their backend is "torchblame_crossref".
    """
    from torchblame.checks.crossref import collecting  # Imports torch, which the command line must not wait for.

    return collecting(scope, ignore)
