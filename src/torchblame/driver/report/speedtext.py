"""The answer of `torchblame slow`, for a terminal."""

from collections.abc import Iterator
from pathlib import Path

from rich.text import Text

from torchblame.driver.investigate.speed.figures import duration
from torchblame.driver.report.text import COLOURS, LabelledRow, counted, labelled, line_text, printable, short
from torchblame.model.files.changes import summary
from torchblame.model.results import DIAGNOSIS, REPORT, WORKAROUND
from torchblame.model.speed.diagnosis import Basis, Cost, SpeedDiagnosis, Spending

_MOST_CULPRITS, _MOST_MINOR, _MOST_FUNCTIONS, _MOST_LINES = 5, 4, 4, 2
_NOTHING = 0.01
"""Of the job's time."""


def speed_text(diagnosis: SpeedDiagnosis, out: Path) -> Text:
    text = Text().append(diagnosis.verdict.value.replace("_", " "), COLOURS.get(diagnosis.verdict, "bold green"))
    text.append(f": {printable(diagnosis.summary)}", "bold").append(f"  ({diagnosis.seconds:.0f} s)\n", "dim")
    return text.append(labelled(speed_rows(diagnosis, out)))


def speed_rows(diagnosis: SpeedDiagnosis, out: Path) -> Iterator[LabelledRow]:
    for number, cost in enumerate(diagnosis.culprits[:_MOST_CULPRITS], 1):
        yield f"culprit {number}" if len(diagnosis.culprits) > 1 else "culprit", f"{cost.name}   ({price(cost)})"
        yield from (("source", line_text(source)) for source in cost.source[:_MOST_LINES])
        yield from cost_rows(cost)
    minor = diagnosis.minor
    for cost in minor[:_MOST_MINOR]:
        place = "".join(f", at {short(Path(source.file))}:{source.line}" for source in cost.source[:1])
        yield "minor", f"{cost.name}{place}   ({minor_price(cost, diagnosis)})"
    if more := len(minor[_MOST_MINOR:]) + len(diagnosis.culprits[_MOST_CULPRITS:]):
        yield "minor", f"the report has {more} more"
    for each in sorted(diagnosis.spending, key=total_of, reverse=True)[:_MOST_FUNCTIONS]:
        parts = ", ".join(f"{duration(seconds)} {label}" for label, seconds in parts_of(each) if seconds >= 0.005)
        yield "time", f"{each.name}, {counted(each.calls, 'call')}: {parts or 'none'}"
    if fix := diagnosis.workaround:
        yield "fix", f"{short(out / WORKAROUND)}   (tried on {fix.tried_on})"
    yield from (("try", advice) for advice in diagnosis.advice)
    yield from (("note", note) for note in diagnosis.notes)
    times = "once" if diagnosis.probes == 1 else f"{diagnosis.probes} times"
    yield "job", f"started {times}; it {summary(diagnosis.changes) or 'changed no file'}"
    for label, name in (("details", DIAGNOSIS), ("report", REPORT)):
        if (out / name).exists():
            yield label, short(out / name)


def cost_rows(cost: Cost) -> Iterator[LabelledRow]:
    yield from (("why", detail) for detail in cost.details)
    if cost.switch:
        yield "cure" if cost.is_cured else "switch", cost.switch.description + (f": {cost.tried}" if cost.tried else "")
        yield from (("switch", statement) for statement in cost.switch.statements if not cost.is_cured)
    if cost.edit:
        yield "edit", f"{cost.edit} (not tried)"


def price(cost: Cost) -> str:
    if cost.basis is Basis.UNKNOWN:
        return "its cost was not measured"
    return (
        f"costs {({Basis.ESTIMATED: 'about ', Basis.AT_MOST: 'at most '}).get(cost.basis, '')}{duration(cost.seconds)}"
    )


def minor_price(cost: Cost, diagnosis: SpeedDiagnosis) -> str:
    is_free = cost.basis is not Basis.UNKNOWN and cost.seconds < _NOTHING * diagnosis.job_seconds
    return "costs next to nothing" if is_free else price(cost)


def cost_so_far(cost: Cost) -> str:
    return f"So far: {cost.name}" + "".join(f", at {each.file}:{each.line}" for each in cost.source[:1]) + "."


def parts_of(spending: Spending) -> list[tuple[str, float]]:
    return [
        ("compiling", sum(spending.compiling.values())),
        ("in compiled code", spending.graphs),
        ("outside its graphs", spending.between),
        ("in the uncompiled original", spending.bypassed),
    ]


def total_of(spending: Spending) -> float:
    return sum(seconds for _, seconds in parts_of(spending))
