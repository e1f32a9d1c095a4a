"""Writes a drawing as SVG."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from unicodedata import east_asian_width

from torchblame.driver.report.pictures.boxes import Box
from torchblame.driver.report.pictures.drawing import DASHED, LINE_COLOUR, NOTE_COLOUR, Drawing, fill_of, in_xml
from torchblame.driver.report.pictures.layout import Point, layout_of

_FONT_SIZE, _LINE, _PAD, _MARGIN = 11, 20, 4, 16
_LETTER = 0.61 * _FONT_SIZE
"""The width of a letter in the usual monospaced fonts, rounded up."""


def svg_of(drawing: Drawing) -> str:
    layout = layout_of({name: _size(drawing.boxes[name]) for name in drawing.order}, drawing.edges)
    width = round(max(layout.width, _width(drawing.title))) + 2 * _MARGIN
    height = round(layout.height) + _LINE + 2 * _MARGIN
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}pt" height="{height}pt" viewBox="0 0 {width} {height}"'
        f' font-family="monospace" font-size="{_FONT_SIZE}">',
        '<marker id="arrow" orient="auto" refX="7" refY="3" markerWidth="7" markerHeight="6">'
        f'<path d="M0 0L7 3L0 6Z" fill="{LINE_COLOUR}"/></marker>',
        '<rect width="100%" height="100%" fill="#ffffff"/>',
        f'<text x="{width / 2}" y="{_MARGIN + _PAD}" text-anchor="middle">{in_xml(drawing.title)}</text>',
        f'<g transform="translate({(width - layout.width) / 2:.1f} {_MARGIN + _LINE})">',
        *map(_edge, layout.routes),
        *("".join(_box(drawing.boxes[name], corner)) for name, corner in layout.corners.items()),
        "</g></svg>",
    ]
    return "\n".join(lines) + "\n"


def _width(text: str) -> float:
    return _LETTER * sum(2 if east_asian_width(letter) in ("W", "F") else 1 for letter in text)


def _size(box: Box) -> tuple[float, float]:
    lines = [*filter(None, (box.title, box.note)), *(row.text for row in box.rows)]
    return max(map(_width, lines), default=0) + 4 * _PAD, len(lines) * _LINE + 2 * _PAD


def _box(box: Box, corner: Point) -> Iterator[str]:
    width, height = _size(box)
    outline = 'stroke-dasharray="5 2"' if box.kind in DASHED else 'rx="7"'
    yield f'<g class="node" transform="translate({corner[0]:.1f} {corner[1]:.1f})">'
    yield f'<rect width="{width:.1f}" height="{height}" fill="{fill_of(box)}" stroke="{LINE_COLOUR}" {outline}/>'
    top = _PAD
    if box.title:
        yield _text(box.title, top, 'font-weight="bold"')
        top += _LINE
    for row in box.rows:
        yield f'<rect x="{_PAD}" y="{top + 1}" width="{width - 2 * _PAD:.1f}" height="{_LINE - 2}" fill="#ffffff"/>'
        yield _text(row.text, top, 'xml:space="preserve"')
        top += _LINE
    if box.note:
        yield _text(box.note, top, f'fill="{NOTE_COLOUR}"')
    yield "</g>"


def _text(text: str, top: int, style: str) -> str:
    return f'<text x="{2 * _PAD}" y="{top + _FONT_SIZE + 3}" {style}>{in_xml(text)}</text>'


def _edge(points: Sequence[Point]) -> str:
    """Returns an arrow through the points. One that points upwards, as folding can make it, is dashed."""
    path = "M{:.0f} {:.0f}".format(*points[0])
    for (x1, y1), (x2, y2) in pairwise(points):
        if round(x1) != round(x2):
            path += f"C{x1:.0f} {(y1 + y2) / 2:.0f} {x2:.0f} {(y1 + y2) / 2:.0f} {x2:.0f} {y2:.0f}"
        elif y1 != y2:
            path += f"V{y2:.0f}"
    dashes = ' stroke-dasharray="5 2"' if points[-1][1] < points[0][1] else ""
    return f'<path class="edge" d="{path}" fill="none" stroke="{LINE_COLOUR}" marker-end="url(#arrow)"{dashes}/>'
