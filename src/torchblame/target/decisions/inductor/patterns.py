"""One match of one rewrite pattern. Off: the nodes are left as they are."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

from torchblame.model.decisions.kinds import Kind
from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.origins import op_name
from torchblame.target.patching import Patch, resolve, wrapped


def hook(board: Switchboard) -> Patch:
    # Inductor cannot lower the random ops that these replace.
    required = resolve("torch._inductor.fx_passes.replace_random:patterns")

    def check(entry: Any, original: Callable[[Any], Any], match: Any) -> Any:
        assert board.graph is not None
        name, last = _name(entry, original), match.nodes[-1]
        # When one variant of a pattern is refused, the next would make the same rewrite. So they share an id.
        family = re.sub(r"_\d+(_\w+)?$", "", name)
        id = board.id(Kind.PATTERN, family, board.graph.place(last), op_name(last))
        known = board.has_met(id)
        decision = board.about(Kind.PATTERN, id, name, match.nodes[::-1])
        if not board.decide(decision):
            return False
        accepted = original(match)
        if accepted is False and not known:
            board.withdraw(decision)
        return accepted

    def apply(original: Callable[..., Any], patterns: Any, *args: Any, **kwargs: Any) -> Any:
        if board.graph is None or patterns is required:
            return original(patterns, *args, **kwargs)
        checks = {id(e): (e, e.extra_check) for entries in patterns.patterns.values() for e in entries}.values()
        for entry, own in checks:
            entry.extra_check = functools.partial(check, entry, own)
        try:
            return original(patterns, *args, **kwargs)
        finally:
            for entry, own in checks:
                entry.extra_check = own

    return wrapped("torch._inductor.pattern_matcher:PatternMatcherPass.apply", apply, takes=("self",))


def _name(entry: Any, own_check: Callable[..., Any]) -> str:
    if name := getattr(entry, "pattern_name", None):
        return str(name)
    function = getattr(entry, "handler", None)
    if function is None and inspect.isfunction(own_check):
        function = inspect.getclosurevars(own_check).nonlocals.get("search_fn")
    while isinstance(function, functools.partial):
        function = function.func
    # Many handlers are closures called `fn`, so the function around them is part of the name.
    whole = str(getattr(function, "__qualname__", type(entry).__name__)).replace(".<locals>", "")
    own = str(getattr(function, "__name__", whole))
    return whole if whole.endswith(own) else own  # A wrapper has taken the name of what it wraps.
