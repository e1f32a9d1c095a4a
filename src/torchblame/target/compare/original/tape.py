"""Stands in for a compiled call whose random numbers eager cannot repeat: its graph, run eagerly."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchblame.target.compare.copies.snapshots import version_of
from torchblame.target.compare.reference import graphs
from torchblame.target.compare.subject import Flat, leaves_of
from torchblame.target.decisions.switchboard import Backend


class _Current(threading.local):
    tape: "Tape | None" = None


_current = _Current()


def taped(backend: Backend) -> Backend:
    """Returns a backend whose graphs note their calls on the tape that is running, if one is."""

    def compile_graph(gm: Any, example_inputs: list[Any]) -> Any:
        eager = graphs.copy_graph(gm)
        holds_tensors = bool(graphs.lift_tensors(eager))
        compiled = backend(gm, example_inputs)

        def run(*args: Any) -> Any:
            if (tape := _current.tape) is None:
                return compiled(*args)
            return tape.note(None if holds_tensors else eager.forward, compiled, args)

        return run

    return compile_graph


class Tape:
    """The graph that one call ran. It can be replayed if that was the only one, and made all of the call's tensors."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        self._tensors, self._versions = list(tensors), _versions(tensors)
        self._eager: Callable[..., Any] | None = None
        self._calls = 0
        self._outer: Tape | None = None
        self._args: Sequence[Any] = ()

    def start(self) -> "Tape":
        self._outer, _current.tape = _current.tape, self
        if self._outer:
            self._outer._calls, self._outer._eager = 2, None
        return self

    def stop(self) -> None:
        _current.tape, self._outer = self._outer, None

    def note(self, eager: Callable[..., Any] | None, compiled: Callable[..., Any], args: Sequence[Any]) -> Any:
        self._calls += 1
        self._eager = eager if self._calls == 1 and self._versions == _versions(self._tensors) else None
        result = compiled(*args)
        if self._eager:
            self._args, self._tensors = args, [*self._tensors, *leaves_of(result)]
            self._versions = _versions(self._tensors)
        return result

    def replay(self, results: Sequence[Any], inputs: int) -> Flat | None:
        """Returns a function that makes these results of the call anew, from copies of its first `inputs` tensors."""
        eager, places = self._eager, {id(each): place for place, each in reversed(list(enumerate(self._tensors)))}
        if eager is None or self._versions != _versions(self._tensors) or any(id(x) not in places for x in results):
            return None
        sources = [place if (place := places.get(id(arg), inputs)) < inputs else None for arg in self._args]
        constants = [arg if source is None else None for arg, source in zip(self._args, sources, strict=True)]
        # Dynamo passes a Python float as a tensor of no dimensions.
        if any(isinstance(each, torch.Tensor) and (each.dim() or each.requires_grad) for each in constants):
            return None
        wanted = [places[id(each)] for each in results]

        def again(copies: list[Any]) -> list[Any]:
            args = [
                _own(each) if place is None else copies[place] for each, place in zip(constants, sources, strict=True)
            ]
            made = [*copies, *leaves_of(eager(*args))]
            return [made[place] for place in wanted]

        return again


def _own(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value


def _versions(values: Sequence[Any]) -> list[int | None]:
    return [version_of(each) for each in values if isinstance(each, torch.Tensor)]
