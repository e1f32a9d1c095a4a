"""Finds what repeats in a schedule, so that one of each can be drawn in place of all."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from msgspec import Struct

from torchblame.driver.report.pictures.boxes import INPUT, Box, Edge, boxes_of, clipped
from torchblame.model.trace import FxGraph, OpKind, Part, Schedule, TracedGraph

FEWEST_COPIES, HUB, MOST_LOOSE, STRETCH = 4, 12, 160, 40
_LIKENESS = 0.8
_INDEX = re.compile(r"(?:^|(?<=\.))\d+(?=\.|$)")


class Section(Struct, frozen=True):
    name: str
    boxes: tuple[int, ...]


class Fold(Struct, frozen=True):
    """Sections of one kind. At first only the first is drawn in full, and one box stands for the rest."""

    noun: str
    sections: tuple[Section, ...]


class Picture(Struct, frozen=True):
    boxes: tuple[Box, ...]
    edges: tuple[Edge, ...]
    folds: tuple[Fold, ...]
    """No box is in more than one."""


def picture_of(graph: TracedGraph, part: Part, schedule: Schedule) -> Picture:
    post_grad = part.post_grad or FxGraph()
    boxes, edges = boxes_of(schedule, post_grad)
    loose = {index for index, box in enumerate(boxes) if box.kind != INPUT}
    folds: list[Fold] = []

    def take(found: Iterator[Fold]) -> None:
        for fold in list(found):
            folds.append(fold)
            loose.difference_update(*(section.boxes for section in fold.sections))

    modules = _modules(schedule, post_grad)
    for depth in range(3):
        take(_layers(graph.dynamo or post_grad, {index: modules[index] for index in sorted(loose)}, depth))
    parameters = {op.target for op in post_grad.ops if op.kind is OpKind.PARAMETER}
    take(_copies(boxes, edges, loose, parameters))
    take(_stretches(boxes, sorted(loose)))
    return Picture(tuple(boxes), tuple(edges), tuple(folds))


def _modules(schedule: Schedule, graph: FxGraph) -> list[str]:
    """Returns each node's module path. A node in two layers goes to the one in which it ends, and in more to none."""
    paths = {op.name: source.module for op in graph.ops for source in graph.sources(op)[:1]}
    modules = []
    for node in schedule.nodes:
        found = [path for leaf in node.leaves() for name in leaf.ops[:1] if (path := paths.get(name))]
        modules.append(found[-1] if found and len({_layer(path, 0) for path in found}) <= 2 else "")
    return modules


def _layer(module: str | None, depth: int) -> str | None:
    """Returns the numbered module at this depth: `encoder.3` at 0 and `encoder.3.heads.1` at 1, for a path in those."""
    indices = list(_INDEX.finditer(module or ""))
    return module[: indices[depth].end()] if module and depth < len(indices) else None


def _layers(traced: FxGraph, modules: dict[int, str], depth: int) -> Iterator[Fold]:
    """Finds numbered modules of one container that run much the same ops, as those of a Sequential often do not."""
    work: dict[str | None, set[tuple[str, int]]] = defaultdict(set)
    for op in traced.ops:
        for source in traced.sources(op)[:1]:
            work[_layer(source.module, depth)].add((op.target, source.line))
    members: dict[str, list[int]] = defaultdict(list)
    for index, module in modules.items():
        if layer := _layer(module, depth):
            members[layer].append(index)

    def alike(one: str, other: str) -> bool:
        shared, either = work[one] & work[other], work[one] | work[other]
        return one.rpartition(".")[0] == other.rpartition(".")[0] and len(shared) >= _LIKENESS * len(either)

    families: dict[str, list[Section]] = defaultdict(list)
    for layer in work:  # In the order in which the model runs them, which the schedule need not keep.
        if layer and len(indices := members[layer]) > 1:
            first = next((other for other in families if alike(layer, other)), layer)
            families[first].append(Section(clipped(layer), tuple(indices)))
    return (Fold("layer", tuple(sections)) for sections in families.values() if len(sections) > 1)


def _copies(boxes: list[Box], edges: list[Edge], loose: set[int], parameters: set[str]) -> Iterator[Fold]:
    """Finds strands that do the same side by side, as an optimizer's do. They may meet at a hub, like a total norm."""
    degree = Counter(end for edge in edges for end in edge)
    free = {index for index in loose if degree[index] <= HUB}
    strand = {index: [index] for index in sorted(free)}
    for source, target in edges:
        if source in free and target in free and strand[source] is not strand[target]:
            smaller, larger = sorted((strand[source], strand[target]), key=len)
            larger += smaller
            strand.update(dict.fromkeys(smaller, larger))
    alike: dict[tuple[str, ...], list[list[int]]] = defaultdict(list)
    for indices in {id(indices): sorted(indices) for indices in strand.values()}.values():
        alike[tuple(sorted(row.label for index in indices for row in boxes[index].rows))].append(indices)
    for strands in alike.values():
        if len(strands) >= FEWEST_COPIES:
            read = [
                min((n for i in each for n in boxes[i].reads if n in parameters), key=len, default="")
                for each in strands
            ]
            sections = (
                Section(clipped(name or boxes[each[0]].name), tuple(each))
                for name, each in zip(read, strands, strict=True)
            )
            yield Fold("parameter" if all(read) else "repeat", tuple(sections))


def _stretches(boxes: list[Box], loose: list[int]) -> Iterator[Fold]:
    """Cuts the boxes that are in no fold into sections, in running order, if they are too many for one picture."""
    if len(loose) > MOST_LOOSE:
        cuts = (tuple(loose[start : start + STRETCH]) for start in range(0, len(loose), STRETCH))
        yield Fold("section", tuple(Section(clipped(boxes[cut[0]].name), cut) for cut in cuts))
