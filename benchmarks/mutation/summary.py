"""Counts the trials, and holds them against the targets."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from .trials import Trial

LEAST_FAULTS, LEAST_PROGRAMS, CAUGHT_PERCENT, RIGHT_PERCENT = 300, 20, 99, 95

_COLUMNS: dict[str, Callable[[Trial], object]] = {
    "injected": lambda trial: True,
    "crashed": lambda trial: trial.crash,
    "above": lambda trial: trial.changed,
    "caught": lambda trial: trial.changed and trial.is_caught,
    "inconclusive": lambda trial: trial.changed and trial.verdict == "inconclusive",
    "missed": lambda trial: trial.changed and not trial.is_caught and trial.verdict != "inconclusive",
}
_OF_THE_SEARCH: dict[str, Callable[[Trial], object]] = {
    "right first": lambda trial: trial.changed and trial.is_right,
    "wrong culprit": lambda trial: trial.changed and trial.is_caught and not trial.is_right,
}


def is_failure(trial: Trial, *, search: bool) -> bool:
    if not trial.fault:
        return trial.verdict != "healthy"
    return bool(trial.changed) and not (trial.is_right if search else trial.is_caught)


def line(trial: Trial) -> str:
    if trial.fault and not trial.verdict:
        return f"{trial.id}: {'crashed' if trial.crash else f'below the threshold ({trial.size:.2g})'}"
    return f"{trial.id}: {trial.verdict} {', '.join(trial.culprits)}".rstrip() + f" ({trial.seconds} s)"


def report(trials: Sequence[Trial], *, search: bool) -> Iterator[str]:
    for trial in (trial for trial in trials if is_failure(trial, search=search)):
        yield line(trial)
        if trial.fault:
            yield f"    truth: {trial.fault}"
            yield f"    {trial.size:.3g} times eager's error; changed: {', '.join(trial.changed)}"
        yield f"    said:  {trial.said}"
    mutants = [trial for trial in trials if trial.fault]
    groups = {"all": mutants}
    for field in ("dtype", "direction", "site", "kind"):
        known = [trial for trial in mutants if trial.changed or field != "direction"]
        for value in sorted({getattr(trial, field) for trial in known}):
            groups[f"{field} {value}"] = [trial for trial in known if getattr(trial, field) == value]
    columns = _COLUMNS | (_OF_THE_SEARCH if search else {})
    yield f"\n{'':<20}" + "".join(f"  {title}" for title in columns)
    for name, group in groups.items():
        counts = (f"  {sum(bool(holds(trial)) for trial in group):>{len(title)}}" for title, holds in columns.items())
        yield f"{name:<20}" + "".join(counts)
    yield "A mutant is backward if only gradients are above the threshold, and has no direction if nothing is."
    verdicts = Counter(trial.verdict for trial in trials if not trial.fault)
    yield "Unmodified programs: " + (
        ", ".join(f"{count} {name}" for name, count in verdicts.most_common()) or "none run"
    )


def targets(trials: Sequence[Trial], *, search: bool) -> Iterator[tuple[str, bool]]:
    """Yields each target with its figure, and whether it is met."""
    mutants, unmodified = [t for t in trials if t.fault], [t for t in trials if not t.fault]
    programs, above = len({trial.program for trial in mutants}), [trial for trial in mutants if trial.changed]
    yield (
        f"{len(mutants)} faults in {programs} programs (at least {LEAST_FAULTS} in {LEAST_PROGRAMS})",
        len(mutants) >= LEAST_FAULTS and programs >= LEAST_PROGRAMS,
    )
    shares = [("caught", sum(trial.is_caught for trial in above), CAUGHT_PERCENT)]
    if search:
        shares.append(("right culprit first", sum(trial.is_right for trial in above), RIGHT_PERCENT))
    for name, count, least in shares:
        text = f"{name}: {count} of {len(above)}, {count / max(len(above), 1):.1%} (at least {least}%)"
        yield text, bool(above) and 100 * count >= least * len(above)
    alarms = sum(trial.verdict in ("fault", "error") for trial in unmodified)
    yield f"unmodified programs called a fault: {alarms} of {len(unmodified)} (none)", bool(unmodified) and not alarms
