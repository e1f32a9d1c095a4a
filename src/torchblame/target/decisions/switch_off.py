"""Keeps some decisions off for the life of the user's own process, with the compile caches on."""

import atexit
import functools
import hashlib
import warnings
from collections.abc import Sequence
from contextlib import ExitStack

import torch

from torchblame.model.decisions.decision import graph_in, kind_of, lasting_id
from torchblame.model.decisions.kinds import Kind, Stage
from torchblame.model.decisions.plan import Plan
from torchblame.model.errors import WorkaroundWarning
from torchblame.model.protocol.events import Event, Met, Refused, Unavailable
from torchblame.target.decisions import settings
from torchblame.target.decisions.dynamo import graphs
from torchblame.target.decisions.hooks import deciding, other_front_ends
from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.frontends import doors, torch_compile
from torchblame.target.frontends.handed import is_split
from torchblame.target.patching import UnavailableError, resolve

_ENTRY_POINTS = (*torch_compile.ENTRY_POINTS, "torch._dynamo.convert_frame:_compile")
"""Where the hooks are installed. `_compile` catches functions that were handed to torch.compile earlier."""

_for_life = ExitStack()


def switch_off(ids: Sequence[str], verified_with: str | None) -> None:
    plan = Plan().without(map(lasting_id, ids))
    if verified_with and _release(verified_with) != _release(torch.__version__):
        _warn(f"this workaround was verified with torch {verified_with}, and this is {torch.__version__}", 4)
    # Hooks are not part of torch's cache keys. Without this, a graph compiled with the fault would be served.
    torch.compiler.config.cache_key_tag += f"+torchblame-{hashlib.sha256(repr(plan.off).encode()).hexdigest()[:8]}"
    unmatched, functions = set(plan.off), set[str | None]()

    def listen(event: Event) -> None:
        if isinstance(event, Refused):
            unmatched.discard(lasting_id(event.id))
        elif isinstance(event, Met) and event.decision.kind is Kind.GRAPH:
            functions.add(graph_in(lasting_id(event.decision.id)))
        elif isinstance(event, Unavailable) and not event.is_setting:
            _warn(f"a part of this workaround may not fit this torch: {event.what}")

    def warn_of_unmatched() -> None:
        # A graph from the cache meets no decisions. It was compiled under the same switches, or it had another key.
        was_cached = resolve("torch._dynamo.utils:counters")["inductor"]["fxgraph_cache_hit"] > 0
        for id in sorted(unmatched):
            if not (was_cached and graph_in(id) in (None, *functions)):
                _warn(f"the compiler never came to {id}, so the workaround did nothing about it")

    @functools.cache
    def install() -> None:
        board = Switchboard(plan, listen)
        board.follows_programs = is_split(board) or any(kind_of(id).row.stage is Stage.EXPORT for id in plan.off)
        for hook in (settings.hook, torch_compile.hook, graphs.hook, other_front_ends, deciding):
            _for_life.enter_context(hook(board))
        atexit.register(warn_of_unmatched)

    doors.open_all(_for_life, install)
    try:
        for entry_point in _ENTRY_POINTS:
            _for_life.enter_context(torch_compile.before_first_call(entry_point, install))
    except UnavailableError as error:
        _warn(f"this workaround does not fit this torch: {error}", 4)


def _release(version: str) -> str:
    return str(version).partition("+")[0]


def _warn(text: str, stacklevel: int = 1) -> None:
    warnings.warn(
        f"torchblame: {text}. Run `torchblame run` without it to see if it is still needed.",
        WorkaroundWarning,
        stacklevel,
    )
