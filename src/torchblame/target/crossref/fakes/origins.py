"""Finds the user's line for an op: on the stack, in the graph node that is running, or where autograd recorded it."""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import chain, takewhile

import torch

from torchblame.model.checks.mismatch import Seen
from torchblame.model.source import Owner, Source, distinct, live_frames, owner, pick_sources
from torchblame.target.origins import frames_in

_REMEMBERED_NODES = 1 << 16
_AUTOGRAD_ENTRY = torch.autograd.graph.__file__

_running_node: ContextVar[tuple[str, Seen] | None] = ContextVar("running_node", default=None)


@dataclass(frozen=True)
class Origin:
    source: tuple[Source, ...]
    backward: bool
    seen: Seen


@contextmanager
def running_node(stack_trace: str, seen: Seen) -> Iterator[None]:
    """Attributes the ops in this block to a graph node that was traced at `stack_trace`."""
    token = _running_node.set((stack_trace, seen))
    try:
        yield
    finally:
        _running_node.reset(token)


def current_stage() -> Seen:
    node = _running_node.get()
    return node[1] if node else Seen.EAGER


class Origins:
    """Remembers the forward line of recent autograd nodes, by their sequence numbers."""

    def __init__(self) -> None:
        self._forward: OrderedDict[int, tuple[int, tuple[Source, ...]]] = OrderedDict()
        self._thread = threading.local()

    def note_forward(self) -> None:
        """Notes the line of the newest autograd node. Call it for every op: its node is made just before dispatch."""
        number = torch.autograd._get_sequence_nr() - 1
        if number == getattr(self._thread, "number", None):
            return
        self._thread.number = number
        thread = threading.get_ident()
        # Each thread counts from zero, and a node does not say which thread made it. No line beats a wrong line.
        ambiguous = self._forward.get(number, (thread,))[0] != thread
        self._forward[number] = thread, () if ambiguous else self._source()
        if len(self._forward) > _REMEMBERED_NODES:
            self._forward.popitem(last=False)

    def current(self) -> Origin:
        backward = torch._C._current_autograd_node() is not None
        return Origin(self._source() or pick_sources(live_frames()), backward, current_stage())

    def _source(self) -> tuple[Source, ...]:
        node = _running_node.get()
        traced = frames_in(node[0]) if node else ()
        autograd_node = torch._C._current_autograd_node()
        if autograd_node is None:
            return pick_sources(chain(traced, live_frames()))
        # Only frames that autograd itself called say anything about this op: a hook, or a hand-written backward.
        inside = pick_sources(chain(traced, takewhile(lambda frame: frame[0] != _AUTOGRAD_ENTRY, live_frames())))
        if traced and inside and owner(inside[-1].file) is Owner.USER:
            return inside
        _, forward = self._forward.get(autograd_node._sequence_nr(), (0, ()))
        return distinct([*inside, *forward])
