"""A picture in Graphviz's language, folded as the page first shows it."""

import html
import re
from collections.abc import Iterator

from torchblame.driver.report.pictures.boxes import INPUT, Box, Row, counted
from torchblame.driver.report.pictures.folding import Fold, Picture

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


def dot_of(picture: Picture, title: str) -> str:
    names = {index: f"n{index}" for index in range(len(picture.boxes))}
    drawn = dict(zip(names.values(), picture.boxes, strict=True))
    for number, fold in enumerate(picture.folds):
        drawn[f"fold{number}"] = _folded(fold)
        for index in (index for section in fold.sections[1:] for index in section.boxes):
            del drawn[names[index]]
            names[index] = f"fold{number}"
    edges = dict.fromkeys((names[source], names[target]) for source, target in picture.edges)
    lines = [
        f'graph [label=<{_text(title)}>, labelloc=t, fontname="Helvetica", ranksep=0.35, pad=0.2]',
        'node [shape=plain, fontname="Courier", fontsize=11]',
        'edge [color="#7b8089", arrowsize=0.6]',
        *(f"{name} [label=<{''.join(_table(box))}>]" for name, box in drawn.items()),
        *(f"{source} -> {target}" for source, target in edges if source != target),
    ]
    return "digraph schedule {\n" + "".join(f"  {line};\n" for line in lines) + "}\n"


def _folded(fold: Fold) -> Box:
    rest = fold.sections[1:]
    span = [rest[0].name, *([f"to {rest[-1].name}"] if len(rest) > 1 else [])]
    note = counted(sum(len(section.boxes) for section in rest), "node")
    return Box("", "fold", counted(len(rest), f"more {fold.noun}"), tuple(Row(label, "", ()) for label in span), note)


def _table(box: Box) -> Iterator[str]:
    style = "dashed" if box.kind in ("fold", "nop", "unknown") else "rounded"
    fill = _FILLS.get(box.kind, "#eef2f8")
    yield f'<table style="{style}" color="#7b8089" bgcolor="{fill}" cellborder="0" cellspacing="3">'
    if box.title:
        yield f'<tr><td align="left"><b>{_text(box.title)}</b></td></tr>'
    for row in box.rows:
        cell = _text(f"{row.label}  {row.value}".strip())
        yield f'<tr><td align="left" bgcolor="#ffffff" cellpadding="3">{cell}</td></tr>'
    if box.note:
        yield f'<tr><td align="left"><font color="#555a63">{_text(box.note)}</font></td></tr>'
    yield "</table>"


def _text(text: str) -> str:
    """Graphviz reads a label as XML, and then expands backslash escapes in it. An empty one is a syntax error."""
    return html.escape(_NOT_IN_XML.sub("?", text)).replace("\\", "\\\\") or " "
