"""Checks the ops that a block of code runs."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from torchblame.model.checks.mismatch import CrossrefResult, Mismatch, OpScope
from torchblame.target.crossref.backend import is_checking_backend
from torchblame.target.crossref.checker import CrossChecker
from torchblame.target.crossref.fakes.stance import compiling_only
from torchblame.target.crossref.interception import OpInterceptor
from torchblame.target.crossref.selection import Selection


@contextmanager
def watching(
    on_mismatch: Callable[[Mismatch], None], *, scope: OpScope = "all", ignore: Iterable[object] = ()
) -> Iterator[CrossChecker]:
    """Checks every op of this thread, of threads it starts and of autograd. Compiled functions run eagerly.

    `on_mismatch` is called as `CrossChecker` describes; missing fake kernels are reported when the block ends.
    """
    checker = CrossChecker(on_mismatch, Selection(scope, ignore))
    try:
        with compiling_only(is_checking_backend), OpInterceptor(checker).on_all_threads():
            yield checker
    finally:
        checker.report_missing_fakes()


@contextmanager
def collecting(scope: OpScope, ignore: Iterable[object]) -> Iterator[CrossrefResult]:
    by_site: dict[str, Mismatch] = {}
    with watching(lambda found: by_site.update({found.site: found}), scope=scope, ignore=ignore) as checker:
        yield CrossrefResult(by_site, lambda: checker.coverage)
