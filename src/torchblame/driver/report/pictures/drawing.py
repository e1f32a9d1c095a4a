"""What a DOT file and an SVG file both show: a picture folded as the page first shows it, and its colours."""

import html
import re

from msgspec import Struct

from torchblame.driver.report.pictures.boxes import INPUT, Box, Row
from torchblame.driver.report.pictures.folding import Fold, Picture
from torchblame.driver.report.text import counted

LINE_COLOUR, NOTE_COLOUR = "#7b8089", "#555a63"
DASHED = ("fold", "nop", "unknown")
_FILLS = {
    "fused": "#dbe7fb",
    "outer_loop": "#e6defa",
    "foreach": "#d5f0e6",
    "template": "#fbe9cf",
    "extern": "#ecebe6",
    "fold": "#f6f6f4",
    INPUT: "#ffffff",
}
_NOT_IN_XML = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


class Drawing(Struct, frozen=True):
    title: str
    boxes: dict[str, Box]
    edges: list[tuple[str, str]]
    order: list[str]
    """The keys of the boxes: the inputs, and then the others as they run."""


def drawing_of(picture: Picture, title: str) -> Drawing:
    """Returns the picture with one box in place of all but the first section of each fold."""
    names = [f"n{index}" for index in range(len(picture.boxes))]
    boxes = dict(zip(names, picture.boxes, strict=True))
    for number, fold in enumerate(picture.folds):
        boxes[f"fold{number}"] = _fold_box(fold)
        for index in (index for section in fold.sections[1:] for index in section.boxes):
            del boxes[names[index]]
            names[index] = f"fold{number}"
    edges = dict.fromkeys((names[source], names[target]) for source, target in picture.edges)
    order = sorted(dict.fromkeys(names), key=lambda name: boxes[name].kind != INPUT)
    return Drawing(title, boxes, [(source, target) for source, target in edges if source != target], order)


def _fold_box(fold: Fold) -> Box:
    rest = fold.sections[1:]
    span = [rest[0].name, f"to {rest[-1].name}"] if len(rest) > 1 else [rest[0].name]
    note = counted(sum(len(section.boxes) for section in rest), "node")
    return Box("", "fold", counted(len(rest), f"more {fold.noun}"), tuple(Row(label, "", ()) for label in span), note)


def fill_of(box: Box) -> str:
    return _FILLS.get(box.kind, "#eef2f8")


def in_xml(text: str) -> str:
    """Escapes text for XML, with `?` for each character that XML cannot hold."""
    return html.escape(_NOT_IN_XML.sub("?", text))
