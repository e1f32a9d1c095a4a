"""Smallest sets: of decisions that still fail, and of switches that cure."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Generic

from torchblame.driver.search.answer import Answer, Ask, Narrowed, T
from torchblame.driver.search.boundary import first_true

Holds = Callable[[Sequence[frozenset[T]]], Sequence[bool]]

LARGEST_SET = 8
"""Past this size a set explains nothing to a reader, and each member costs a binary search."""
NEIGHBOURS = 4
LARGEST_SPLIT = 16
"""How many groups may be tried to get round switches that break the program in another way."""


@dataclass(frozen=True)
class Isolation(Generic[T]):
    """A set that fails with everything else off."""

    needed: tuple[T, ...]
    """Taking away any one of these makes the failure go."""
    supporting: tuple[T, ...] = ()
    """The program cannot run without these, so nothing is known against them."""


def isolate(
    items: Sequence[T],
    ask: Ask[T],
    *,
    width: int = 1,
    likely: Collection[T] = (),
    favourite: T | None = None,
    narrowed: Narrowed | None = None,
) -> Isolation[T] | None:
    """Finds a smallest set of items that fails with all the others off, or None if none can be shown.

    `ask` is given the items to leave on. The result rests on answers alone: the set was seen to fail, and the set
    less each needed member was seen to pass. The favourite is first tried alone.
    """
    fails = _answers(ask, Answer.FAILS)
    alone = [item for item in items if item == favourite]
    found = alone if alone and fails([frozenset(alone)])[0] else _smallest(items, fails, width, likely, narrowed)
    found, without = _pruned(found, ask, Answer.FAILS)
    needed = tuple(item for item in found if without[item] is Answer.PASSES)
    return Isolation(needed, tuple(item for item in found if item not in needed)) if found else None


def smallest_cure(
    items: Sequence[T], ask: Ask[T], *, width: int = 1, narrowed: Narrowed | None = None
) -> tuple[T, ...] | None:
    """Finds a smallest set of switches that makes the failure go, favouring those that come first.

    `ask` is given the switches to throw. They are tried all at once. A group that breaks the program in another
    way may hide a cure, so it is split.
    """
    groups, tried = [list(items)] if items else [], 0
    while groups and tried < LARGEST_SPLIT:
        batch, groups = groups[:width], groups[width:]
        tried += len(batch)
        for group, answer in zip(batch, ask([frozenset(group) for group in batch]), strict=True):
            if answer is Answer.PASSES:
                found = _smallest(group, _answers(ask, Answer.PASSES), width, (), narrowed)
                found, _ = _pruned(found, ask, Answer.PASSES)
                return tuple(item for item in items if item in found) or None
            if answer is not Answer.FAILS and len(group) > 1:
                groups += [group[: len(group) // 2], group[len(group) // 2 :]]
    return None


def shortest_run(
    items: Sequence[T],
    ask: Ask[T],
    *,
    width: int = 1,
    likely: Collection[T] = (),
    narrowed: Narrowed | None = None,
) -> tuple[T, ...] | None:
    """Finds a shortest run of neighbouring items that fails with all the others off.

    This is for items that act together only while nothing between them is off. The two ends are needed; those in
    between may be bystanders.
    """
    fails = _answers(ask, Answer.FAILS)
    hinted = [index for index, item in enumerate(items) if item in likely]
    end = first_true(
        lambda ends: fails([frozenset(items[:end]) for end in ends]),
        0,
        len(items),
        width=width,
        guesses=(hinted[-1] + 1, hinted[-1]) if hinted else (),
        narrowed=narrowed,
    )
    length = first_true(
        lambda lengths: fails([frozenset(items[end - length : end]) for length in lengths]),
        0,
        end,
        width=width,
        guesses=(1, NEIGHBOURS),
        narrowed=narrowed,
    )
    run = tuple(items[end - length : end])
    return run if run and fails([frozenset(run)])[0] else None


def _pruned(found: list[T], ask: Ask[T], wanted: Answer) -> tuple[list[T], dict[T, Answer]]:
    """Drops each item that the answer does not depend on, and gives the answer without each of the rest.

    Such an item gets in when it mends what an earlier one broke.
    """
    while found:
        without = dict(zip(found, ask([frozenset(found) - {item} for item in found]), strict=True))
        if wanted not in without.values():
            return found, without
        spare = next(item for item in found if without[item] is wanted)
        found = [item for item in found if item != spare]
    return [], {}


def _answers(ask: Ask[T], wanted: Answer) -> Holds[T]:
    return lambda sets: [answer is wanted for answer in ask(sets)]


def _smallest(
    items: Sequence[T], holds: Holds[T], width: int, likely: Collection[T], narrowed: Narrowed | None
) -> list[T]:
    """Finds a small set that holds, with one binary search for each member. Returns an empty one if it gives up.

    Invariant: `kept` with all of `pool` holds, and `kept` alone does not. The last item of the shortest prefix that
    holds cannot be spared, and nothing after it is needed.
    """
    first = [item for item in items if item in likely]
    pool = first + [item for item in items if item not in likely]
    guess = len(first)
    kept: list[T] = []
    while pool and len(kept) < LARGEST_SET:

        def prefixes_hold(lengths: Sequence[int], pool: list[T] = pool) -> Sequence[bool]:
            return holds([frozenset(kept + pool[:length]) for length in lengths])

        length = first_true(prefixes_hold, 0, len(pool), width=width, guesses=[guess], narrowed=narrowed)
        kept.append(pool[length - 1])
        if holds([frozenset(kept)])[0]:
            return kept
        # Decisions that fail together tend to be neighbours, so the nearest go first.
        pool, guess = pool[: length - 1][::-1], NEIGHBOURS
    return []
