"""torch.compile backends that check the ops of the decomposed forward and backward graphs."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torchblame.model.checks.mismatch import Coverage, Mismatch, MismatchWarning, OpScope, Seen
from torchblame.target.crossref.checker import CrossChecker
from torchblame.target.crossref.graphs import compile_decomposed
from torchblame.target.crossref.interception import OpInterceptor
from torchblame.target.crossref.selection import Selection


class CheckingBackend:
    """Stands in for another backend, whose `mode` and `options` it accepts and does not use."""

    __name__ = "torchblame_crossref"

    def __init__(
        self, on_mismatch: Callable[[Mismatch], None], *, scope: OpScope = "all", ignore: Iterable[object] = ()
    ) -> None:
        self._checker = CrossChecker(on_mismatch, Selection(scope, ignore))
        self._interceptor = OpInterceptor(self._checker)

    @property
    def coverage(self) -> Coverage:
        return self._checker.coverage

    def __call__(self, graph: Any, example_inputs: list[Any], **_settings: object) -> Callable[..., Any]:
        return compile_decomposed(graph, example_inputs, self._interceptor, rescue_dropped=False)

    def as_traced(self, graph: Any, example_inputs: list[Any]) -> Callable[..., Any]:
        """Compiles nothing, and checks the ops as Dynamo traced them, which works even where AOTAutograd raises."""
        return lambda *inputs: self._interceptor.run_graph(graph, Seen.EAGER, list(inputs))


def torchblame_crossref(
    graph: Any, example_inputs: list[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """The registered backend. An active `torchblame.crossref()` sees the same ops, with the same source lines."""
    options = options or {}
    if unknown := sorted(options.keys() - {"scope", "ignore"}):
        raise ValueError(f"the torchblame_crossref backend takes the options 'scope' and 'ignore', not {unknown}")
    checker = CrossChecker(_warn, Selection(options.get("scope", "all"), options.get("ignore", ())))
    return compile_decomposed(graph, example_inputs, OpInterceptor(checker), rescue_dropped=True)


def is_checking_backend(backend: object) -> bool:
    return backend is torchblame_crossref or isinstance(backend, CheckingBackend)


def _warn(mismatch: Mismatch) -> None:
    file, line = (mismatch.source[-1].file, mismatch.source[-1].line) if mismatch.source else ("<graph>", 0)
    warnings.warn_explicit(str(mismatch), MismatchWarning, file, line)
