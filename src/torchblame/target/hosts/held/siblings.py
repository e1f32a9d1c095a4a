"""Says what tells one graph from the others of the same function."""

import re
from collections.abc import Sequence

from torchblame.target.hosts.held.recompiling import KeptGraph

_MOST_NAMED = 2


def what_sets_apart(kept: KeptGraph, compiled: Sequence[KeptGraph]) -> str:
    """Returns text like `graph 2 of 2, for input_ids [1, 1] where graph 1 has [1, 6]`, or none for an only graph."""
    siblings = [each for each in compiled if each.graph.name == kept.graph.name]
    if len(siblings) < 2:
        return ""
    place = next(index for index, each in enumerate(siblings) if each is kept)
    other = place - 1 if place else 1
    mine, theirs = kept.shapes, siblings[other].shapes
    differing = [name for name in mine if theirs.get(name, mine[name]) != mine[name]][:_MOST_NAMED]
    text = f"graph {place + 1} of {len(siblings)}"
    if differing:
        text += f", for {' and '.join(f'{_plain(name)} {mine[name]}' for name in differing)}"
        text += f" where graph {other + 1} has {' and '.join(str(theirs[name]) for name in differing)}"
    return text


def _plain(name: str) -> str:
    """Turns `kwargs['mask']` into `mask`."""
    return re.sub(r"^kwargs\['(\w+)'\]", r"\1", name)
