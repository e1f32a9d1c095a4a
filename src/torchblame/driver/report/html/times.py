"""The bars that show where a job's time went. All are on one scale, that of the whole job."""

from typing import Any

from torchblame.driver.investigate.speed.figures import duration
from torchblame.driver.report.speedtext import cost_rows, minor_price, parts_of, price, total_of
from torchblame.driver.report.text import counted
from torchblame.model.speed.account import Phase
from torchblame.model.speed.diagnosis import Cost, SpeedDiagnosis, Spending

_MOST_BARS = 12
_COLOURS = ("compiling", "compiled", "eager", "eager")
_UNSEEN = 0.002


def times_of(diagnosis: SpeedDiagnosis) -> dict[str, Any]:
    whole = max(diagnosis.job_seconds, sum(map(total_of, diagnosis.spending)), 1e-9)

    def bar(name: str, caption: str, parts: list[tuple[str, str, float]], source: Any = None) -> dict[str, Any]:
        drawn = [
            {"colour": colour, "title": f"{label} {duration(seconds)}", "percent": round(100 * seconds / whole, 2)}
            for colour, label, seconds in parts
            if seconds > _UNSEEN * whole
        ]
        return {"name": name, "caption": caption, "parts": drawn, "source": source}

    def entry(cost: Cost, words: str) -> dict[str, Any]:
        percent = round(min(100 * cost.seconds / whole, 100), 2)
        return {"cost": cost, "price": words, "percent": percent, "rows": list(cost_rows(cost))}

    columns = zip(_COLOURS, *map(parts_of, diagnosis.spending), strict=True) if diagnosis.spending else ()
    sums = [(colour, parts[0][0], sum(seconds for _, seconds in parts)) for colour, *parts in columns]
    rest = ("rest", "the rest of the job", whole - sum(seconds for *_, seconds in sums))
    bars = [bar("The job", f"{duration(whole)} from its first torch.compile", [*sums, rest])] if sums else []
    for each in sorted(diagnosis.spending, key=total_of, reverse=True)[:_MOST_BARS]:
        caption = f"{counted(each.calls, 'call')}, {counted(each.compiles, 'compile')}"
        bars.append(bar(each.name, caption, _parts(each), next(iter(each.source), None)))
    return {
        "bars": bars,
        "culprits": [entry(cost, price(cost)) for cost in diagnosis.culprits],
        "minor": [entry(cost, minor_price(cost, diagnosis)) for cost in diagnosis.minor],
        "workaround": diagnosis.workaround,
    }


def _parts(spending: Spending) -> list[tuple[str, str, float]]:
    phases = [(f"phase-{list(Phase).index(phase)}", phase.value, time) for phase, time in spending.compiling.items()]
    return phases + [(colour, *part) for colour, part in zip(_COLOURS, parts_of(spending), strict=True)][1:]
