"""Lays out boxes in layers from top to bottom, so that no box overlaps another and no edge crosses a box."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

BOX_GAP, LAYER_GAP = 16, 32
_SWEEPS = 3

Point = tuple[float, float]


@dataclass(frozen=True)
class BoxLayout:
    corners: dict[str, Point]
    """The top left corner of each box."""
    routes: list[list[Point]]
    """The points of each edge, from its source to its target."""
    width: float
    height: float


@dataclass(eq=False)
class _LayerPlace:
    """Room in one layer: for a box, or for the edges of one box on their way past. `x` is its middle."""

    width: float = 0
    x: float = 0
    above: list["_LayerPlace"] = field(default_factory=list)
    below: list["_LayerPlace"] = field(default_factory=list)


def layout_of(sizes: Mapping[str, tuple[float, float]], edges: Sequence[tuple[str, str]]) -> BoxLayout:
    """Places boxes of these widths and heights, given in running order. An edge to an earlier box points upwards."""
    order = {name: index for index, name in enumerate(sizes)}
    downwards = [(one, other) if order[one] < order[other] else (other, one) for one, other in edges]
    depths = _depths(list(sizes), downwards)
    places = {(name, depths[name]): _LayerPlace(width) for name, (width, _) in sizes.items()}
    for upper, lower in downwards:
        passing = [places.setdefault((upper, depth), _LayerPlace()) for depth in range(depths[upper], depths[lower])]
        for one, other in pairwise([*passing, places[lower, depths[lower]]]):
            if one not in other.above:
                one.below.append(other)
                other.above.append(one)

    layers: list[list[_LayerPlace]] = [[] for _ in range(max(depths.values(), default=-1) + 1)]
    for (_, depth), place in places.items():
        layers[depth].append(place)
    for _ in range(_SWEEPS):
        for layer in reversed(layers):
            _arrange(layer, {place: place.below for place in layer})
        for layer in layers:
            _arrange(layer, {place: place.above for place in layer})
    left = min((place.x - place.width / 2 for place in places.values()), default=0)
    xs = {key: place.x - left for key, place in places.items()}
    tops = [0.0]
    for depth in range(len(layers)):
        tallest = max((height for name, (_, height) in sizes.items() if depths[name] == depth), default=0)
        tops.append(tops[-1] + tallest + LAYER_GAP)

    routes = []
    for (source, _), (upper, lower) in zip(edges, downwards, strict=True):
        points = [(xs[upper, depths[upper]], tops[depths[upper]] + sizes[upper][1])]
        for depth in range(depths[upper] + 1, depths[lower] + 1):
            x = xs[lower if depth == depths[lower] else upper, depth]
            points += [(points[-1][0], tops[depth] - LAYER_GAP), (x, tops[depth])]
        routes.append(points if source == upper else points[::-1])
    corners = {name: (xs[name, depth] - sizes[name][0] / 2, tops[depth]) for name, depth in depths.items()}
    width = max((xs[key] + place.width / 2 for key, place in places.items()), default=0)
    return BoxLayout(corners, routes, width, max(0, tops[-1] - LAYER_GAP))


def _depths(names: Sequence[str], downwards: Sequence[tuple[str, str]]) -> dict[str, int]:
    """Returns the layer of each box. One that reads no other box sits just above its first reader."""
    above, below = defaultdict(list), defaultdict(list)
    for upper, lower in downwards:
        above[lower].append(upper)
        below[upper].append(lower)
    depths: dict[str, int] = {}
    for name in names:
        depths[name] = max((depths[upper] + 1 for upper in above[name]), default=0)
    for name in names:
        if not above[name]:
            depths[name] = min((depths[lower] - 1 for lower in below[name]), default=0)
    return depths


def _arrange(layer: list[_LayerPlace], neighbours: Mapping[_LayerPlace, list[_LayerPlace]]) -> None:
    """Moves each place towards the mean of its neighbours, which untangles edges, and keeps the places apart."""
    for place, others in neighbours.items():
        if others:
            place.x = sum(other.x for other in others) / len(others)
    layer.sort(key=lambda place: place.x)
    gaps = [(one.width + other.width) / 2 + BOX_GAP for one, other in pairwise(layer)]
    rightwards, leftwards = [place.x for place in layer], [place.x for place in layer]
    for index, gap in enumerate(gaps):
        rightwards[index + 1] = max(rightwards[index + 1], rightwards[index] + gap)
    for index, gap in reversed(list(enumerate(gaps))):
        leftwards[index] = min(leftwards[index], leftwards[index + 1] - gap)
    # Pushing either way leaves the gaps, and so does the mean of the two, which favours no side.
    for place, right, left in zip(layer, rightwards, leftwards, strict=True):
        place.x = (right + left) / 2
