"""The entry point: wraps backends and compiled callables, and keeps one tally for them all."""

from collections.abc import Callable
from typing import Any

from msgspec import structs

from torchblame.model.checks.comparison import Checking, Difference, Tally
from torchblame.target.compare.evidence import Evidence
from torchblame.target.compare.exported import Exports
from torchblame.target.compare.graph import compile_checked
from torchblame.target.compare.ledger import Ledger
from torchblame.target.compare.original.check import Originals
from torchblame.target.compare.original.tape import taped
from torchblame.target.compare.whole import check_whole
from torchblame.target.decisions.switchboard import Backend
from torchblame.target.frontends.export.attempts import Attempt
from torchblame.target.origins import Graph


class EagerChecker:
    """Compares compiled calls with eager until the first fault. That call, or its backward, calls `on_fault`."""

    def __init__(self, options: Checking, on_fault: Callable[[Difference], None]) -> None:
        def found(fault: Difference) -> None:
            self._originals.faults += 1
            on_fault(fault)

        self._ledger = Ledger(options, found)
        self._originals: Originals = Originals(self._ledger)
        self._exports = Exports(self._ledger)

    @property
    def tally(self) -> Tally:
        return structs.replace(self._ledger.tally, originals=self._originals.tally)

    @property
    def evidence(self) -> Evidence | None:
        """The faulty call, or else one that raised or awaits its backward. Kept only for graphs with an `origin`."""
        return self._ledger.evidence

    def recall(self, fault: Difference | None) -> None:
        """Notes the known fault of a call that is repeated, so that an equal difference needs no float64 run."""
        self._ledger.known_fault = fault

    def forgive(self) -> None:
        """Forgets the fault, once it has been cured, so that later calls are compared again."""
        self._ledger.fault = None

    def count_anew(self) -> None:
        self._ledger.count_anew()

    def calls(self, name: str) -> int:
        return max(self._ledger.calls(name), self._originals.calls(name))

    def backend(self, inner: Backend, name: str, origin: Graph | None = None) -> Backend:
        """Returns a Dynamo backend that compiles with `inner`. Graphs of one `name` share a count of calls.

        `inner` is called a second time, on a copy, for a graph that draws random numbers.
        """

        def checked(gm: Any, example_inputs: list[Any]) -> Any:
            return compile_checked(self._ledger, name, origin, inner, gm, example_inputs)

        return taped(checked)

    def sampled(self, original: Any, compiled: Callable[..., Any], name: str, *, same_draws: bool = False) -> Any:
        """Returns a function that calls `compiled`, and compares some calls with a harmless rehearsal of `original`."""
        return self._originals.wrap(original, compiled, name, same_draws=same_draws)

    def exported(self, attempt: Attempt, action: Callable[[], Any]) -> Any:
        """Makes a call of an exported program, and compares it with a harmless rehearsal of the original module."""
        return self._exports.compared(attempt, action)

    def callable(self, original: Callable[..., Any], compiled: Callable[..., Any], name: str) -> Callable[..., Any]:
        """Returns a function that calls `compiled`, and compares it with `original` run on copies."""
        return check_whole(self._ledger, name, original, compiled)
