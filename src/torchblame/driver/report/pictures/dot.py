"""Writes a drawing in Graphviz's language."""

from collections.abc import Iterator

from torchblame.driver.report.pictures.boxes import Box
from torchblame.driver.report.pictures.drawing import DASHED, LINE_COLOUR, NOTE_COLOUR, Drawing, fill_of, in_xml


def dot_of(drawing: Drawing) -> str:
    lines = [
        f'graph [label=<{_text(drawing.title)}>, labelloc=t, fontname="Helvetica", ranksep=0.35, pad=0.2]',
        'node [shape=plain, fontname="Courier", fontsize=11]',
        f'edge [color="{LINE_COLOUR}", arrowsize=0.6]',
        *(f"{name} [label=<{''.join(_table(box))}>]" for name, box in drawing.boxes.items()),
        *(f"{source} -> {target}" for source, target in drawing.edges),
    ]
    return "digraph schedule {\n" + "".join(f"  {line};\n" for line in lines) + "}\n"


def _table(box: Box) -> Iterator[str]:
    style = "dashed" if box.kind in DASHED else "rounded"
    yield f'<table style="{style}" color="{LINE_COLOUR}" bgcolor="{fill_of(box)}" cellborder="0" cellspacing="3">'
    if box.title:
        yield f'<tr><td align="left"><b>{_text(box.title)}</b></td></tr>'
    for row in box.rows:
        yield f'<tr><td align="left" bgcolor="#ffffff" cellpadding="3">{_text(row.text)}</td></tr>'
    if box.note:
        yield f'<tr><td align="left"><font color="{NOTE_COLOUR}">{_text(box.note)}</font></td></tr>'
    yield "</table>"


def _text(text: str) -> str:
    """Escapes a label. Graphviz reads it as XML, then expands its backslash escapes, and rejects an empty one."""
    return in_xml(text).replace("\\", "\\\\") or " "
