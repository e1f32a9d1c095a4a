"""A diagnosis that knows its folder, and can show itself."""

import html
from pathlib import Path
from typing import Any

from msgspec import structs

from torchblame.model import diagnosis
from torchblame.model.results import REPORT


class Showing:
    """Shows a diagnosis as text, and in a notebook as a table. It must be the first base, or IPython takes the repr."""

    __slots__ = ()
    verdict: diagnosis.Verdict
    summary: str

    def __str__(self) -> str:
        from torchblame.driver.report.text import labelled, printable

        return f"{printable(self._headline)}\n{labelled(self._rows).plain}"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        cell = 'style="text-align: left; vertical-align: top; white-space: pre-wrap"'
        rows = "".join(
            f"<tr><th {cell}>{html.escape(label)}</th><td {cell}><code>{html.escape(text)}</code></td></tr>"
            for label, text in self._rows
        )
        return f"<div><p><strong>{html.escape(self._headline)}</strong></p><table>{rows}</table></div>"

    @property
    def _headline(self) -> str:
        return f"{self.verdict.value.replace('_', ' ')}: {self.summary}"

    @property
    def _rows(self) -> list[tuple[str, str]]:
        raise NotImplementedError


class Diagnosis(Showing, diagnosis.Diagnosis, frozen=True, kw_only=True):
    """The fields of diagnosis.json, and the folder that holds it."""

    out: str
    """The folder that holds its files."""

    @classmethod
    def of(cls, plain: diagnosis.Diagnosis, out: Path) -> "Diagnosis":
        return cls(**structs.asdict(plain), out=str(out.absolute()))

    @property
    def _rows(self) -> list[tuple[str, str]]:
        from torchblame.driver.report.text import rows, sequel_rows, short

        out = Path(self.out)
        report = [("report", short(out / REPORT))] if (out / REPORT).exists() else []
        return [*rows(self, out), *sequel_rows(self, out), *report]
