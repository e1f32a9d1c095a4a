"""Finds what makes a graph large: a loop that was unrolled, or one kind of block many times."""

import ast
import linecache
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any

from torchblame.model.source import Frame, Owner, distinct, owner, source_at
from torchblame.model.speed.account import Repetition
from torchblame.target.origins import Graph, frames_in

_LEAST_OPS, _LEAST_TURNS, _LEAST_BLOCKS = 48, 8, 4
_LOOPS = (ast.For, ast.While, ast.ListComp, ast.GeneratorExp, ast.DictComp, ast.SetComp)


def repetitions_in(gm: Any, graph: Graph) -> list[Repetition]:
    """Returns them with the one that holds most ops first."""
    calls = [node for node in gm.graph.nodes if node.op.startswith("call")]
    alike: defaultdict[object, list[Any]] = defaultdict(list)
    for node in calls if len(calls) >= _LEAST_OPS else ():
        alike[node.meta.get("stack_trace"), str(node.target)].append(node)
    groups: defaultdict[tuple[str, Frame | None], list[list[Any]]] = defaultdict(list)
    for nodes in alike.values():
        block = _block_of(nodes)
        if len(nodes) >= (_LEAST_BLOCKS if block else _LEAST_TURNS):
            loop = next(filter(None, map(_loop_around, frames_in(nodes[0].meta.get("stack_trace") or ""))), None)
            if block or loop:
                groups[block, None if block else loop].append(nodes)
    found = [_repetition(graph, block, loop, group) for (block, loop), group in groups.items()]
    return sorted(found, key=lambda each: -each.ops)


def _repetition(graph: Graph, block: str, loop: Frame | None, group: list[list[Any]]) -> Repetition:
    first = group[0][0]
    frames = frames_in(first.meta.get("stack_trace") or "")
    loop = loop or next(filter(None, map(_loop_around, reversed(frames))), None)
    source = distinct([*([source_at(*loop)] if loop else []), *graph.sources(first.meta)])
    if block:
        times = len({path for nodes in group for node in nodes for path, kind in _modules(node) if kind == block})
    else:
        times = min(map(len, group))  # An op may be on its line twice.
    return Repetition(times, sum(map(len, group)), source, block)


def _modules(node: Any) -> list[tuple[str, str]]:
    """Returns the path and the class of each module that the node is in, from the outside in."""
    stack = node.meta.get("nn_module_stack") or {}
    return [(str(path), getattr(kind, "__name__", str(kind))) for path, kind in stack.values()]


def _block_of(nodes: Sequence[Any]) -> str:
    """Returns the outermost class of which these nodes lie in many different modules."""
    for level in zip(*map(_modules, nodes), strict=False):
        kind, count = Counter(kind for _, kind in set(level)).most_common(1)[0]
        if count >= _LEAST_BLOCKS:
            return str(kind)
    return ""


@cache
def _loop_around(frame: Frame) -> Frame | None:
    file, line = frame
    firsts = [first for first, last in _loops_in(file) if first <= line <= last]
    return (file, max(firsts)) if firsts else None


@cache
def _loops_in(file: str) -> list[tuple[int, int]]:
    if owner(file) not in (Owner.USER, Owner.LIBRARY):
        return []
    loops = (node for node in ast.walk(ast.parse("".join(linecache.getlines(file)))) if isinstance(node, _LOOPS))
    return [(loop.lineno, loop.end_lineno or loop.lineno) for loop in loops]
