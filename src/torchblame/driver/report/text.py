"""A diagnosis, or a list of decisions, for the terminal."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from rich.text import Text

from torchblame.model.checks.kernels import first_wrong
from torchblame.model.checks.mismatch import Mismatch
from torchblame.model.decisions.decision import Decision
from torchblame.model.decisions.kinds import KINDS, Kind, Trait
from torchblame.model.decisions.plan import Rung
from torchblame.model.diagnosis import Culprit, Diagnosis, Place, Replay, Role, RungResult, Verdict
from torchblame.model.failure import Ending, Failure
from torchblame.model.files.changes import summary
from torchblame.model.front_ends import FrontEnd
from torchblame.model.results import DIAGNOSIS, FAILING_PLAN, ISSUE, PASSING_PLAN, REPORT, REPRO, WORKAROUND
from torchblame.model.source import Owner, Source, owner
from torchblame.model.workload import Form

MOST_LINES, MOST_OPS, MOST_PLACES, LONGEST_FAILURE, LONGEST_CALL = 3, 6, 4, 240, 160

COLOURS = {
    Verdict.FAULT: "bold red",
    Verdict.SLOW: "bold red",
    Verdict.INCONCLUSIVE: "bold yellow",
    Verdict.FAILS_WITHOUT_COMPILE: "bold yellow",
}
RUNGS = {
    Rung.NONE: "no compiler",
    Rung.DYNAMO: "Dynamo",
    Rung.AOT_AUTOGRAD: "AOTAutograd",
    Rung.DECOMPOSITION: "decompositions",
    Rung.INDUCTOR: "Inductor",
    Rung.FULL: "fully compiled",
}
_EXPORTED = {Rung.NONE: "the original module", Rung.DYNAMO: "exported"}
_OTHER_RUNGS = {FrontEnd.EXPORT: _EXPORTED, FrontEnd.PACKAGE: _EXPORTED, FrontEnd.INDUCTOR: {Rung.DYNAMO: "the graph"}}
_STOPPING = {
    "no compiler": "without the compiler",
    "the original module": "with the original module",
    "exported": "as an exported graph",
    "the graph": "when the graph runs eagerly",
    "decompositions": "if compiling stops after the decompositions",
    "fully compiled": "when fully compiled",
}
_ROLES = {Role.CAUSE: "with", Role.CONDITION: "needs", Role.SYMPTOM: "shows in"}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

LabelledRow = tuple[str, str]


def diagnosis_text(diagnosis: Diagnosis, out: Path, next_step: str = "") -> Text:
    """Leads with what went wrong, where, and what to do. The evidence comes after a gap."""
    text = Text().append(diagnosis.verdict.value.replace("_", " "), COLOURS.get(diagnosis.verdict, "bold green"))
    cost = counted(diagnosis.probes, "probe") + (f", {diagnosis.seconds:.0f} s" if diagnosis.workload else "")
    text.append(f": {printable(diagnosis.summary)}", "bold").append(f"  ({cost})\n", "dim")
    answer = [*answer_rows(diagnosis), *([("next", next_step)] if next_step else [])]
    return text.append(labelled(answer)).append("\n" if answer else "").append(labelled(evidence_rows(diagnosis, out)))


def sequel_text(diagnosis: Diagnosis, out: Path, notes: Sequence[str]) -> Text:
    """Returns the rows for what is made after the diagnosis is printed: the workaround, the repro and the issue."""
    return labelled([*sequel_rows(diagnosis, out), *(("note", note) for note in notes)])


def sequel_rows(diagnosis: Diagnosis, out: Path) -> Iterator[LabelledRow]:
    if fix := diagnosis.workaround:
        yield "fix", f"{short(out / WORKAROUND)}   ({fix.speed_text}; tried on {fix.tried_on})"
        yield "fix", f"it does this: {fix.description}"
    yield from (("or", f"{cure.description}   ({cure.speed_text})") for cure in diagnosis.cures if cure.code)
    if repro := diagnosis.repro:
        facts = [counted(repro.ops, "op")] if repro.ops else []
        facts += [f"{repro.lines} lines", "verified" if repro.fresh else "not checked in a fresh process"]
        facts += [] if repro.finished else ["might shrink further with a larger --reduce-seconds"]
        yield "repro", f"{short(out / REPRO)}   ({', '.join(facts)})"
        if repro.data:
            yield "warning", f"{short(out / repro.data)} holds values from your run. Think before you share it."
    for each in diagnosis.against:
        yield "against", f"torch {each.torch} ({short(Path(each.python))}): {each.result}"
        if each.fate:
            yield "against", each.fate_text + (f"; {REPORT} has the diff" if each.diff else "")
    if (out / ISSUE).exists():
        yield "issue", f"{short(out / ISSUE)}   (a draft; nothing has been sent)"


def labelled(rows: Iterable[LabelledRow]) -> Text:
    text, previous = Text(), None
    for label, value in rows:
        text.append(f"\n  {'' if label == previous else label:<9} ", "cyan")
        text.append(printable(value), "bold" if label.startswith("culprit") else "")
        previous = label
    return text


def decisions_text(decisions: Sequence[Decision]) -> Text:
    text = Text()
    for kind in KINDS:
        if of_kind := [decision for decision in decisions if decision.kind is kind]:
            text.append(f"{kind.value} ({len(of_kind)})\n", "bold cyan")
        for decision in of_kind:
            where = f"  {file_and_line(decision.source[0])}" if decision.source else ""
            text.append(printable(f"  {decision.name}{where}\n")).append(printable(f"      {decision.id}\n"), "dim")
    return text


def rows(diagnosis: Diagnosis, out: Path) -> Iterator[LabelledRow]:
    yield from answer_rows(diagnosis)
    yield from evidence_rows(diagnosis, out)


def answer_rows(diagnosis: Diagnosis) -> Iterator[LabelledRow]:
    if failure := diagnosis.failure:
        yield "failure", str(failure)[: None if failure.ending is Ending.WRONG else LONGEST_FAILURE]
        if not diagnosis.culprits:
            yield from (("at", line_text(source)) for source in failure.source)
    several = len({culprit.fault for culprit in diagnosis.culprits}) > 1
    previous = None
    shown: set[str] = set()
    for culprit in diagnosis.culprits:
        if previous is None or previous.fault != culprit.fault:
            label = f"culprit {culprit.fault}" if several else "culprit"
        else:
            label = _ROLES[culprit.role]
        yield from _culprit_rows(culprit, label, repeats=previous is not None and previous.source == culprit.source)
        for mismatch in diagnosis.mismatches:
            if mismatch.op == culprit.name and mismatch.site not in shown:
                shown.add(mismatch.site)
                yield from _mismatch_rows(mismatch, with_source=mismatch.source[:1] != culprit.source[:1])
        previous = culprit
    yield from (("or set", cure.description) for cure in diagnosis.cures if not cure.code)
    yield from (("learned", fact) for fact in diagnosis.learned)
    yield from (("try", advice) for advice in diagnosis.advice)


def evidence_rows(diagnosis: Diagnosis, out: Path) -> Iterator[LabelledRow]:
    if failure := diagnosis.failure:
        yield from error_rows(failure)
    for lead in diagnosis.leads:
        fact = (
            "writes to what the compiler takes for read-only"
            if lead.kernel_writes
            else "disagrees with its fake kernel"
        )
        yield "lead", f"{lead.op} {fact}, but was not shown to cause a failure"
        yield from _mismatch_rows(lead, with_source=True)
    if len(diagnosis.ladder) > 1:
        yield "stages", _stages_text(diagnosis)
    if kernel := first_wrong(diagnosis.kernels):
        yield "kernel", f"{kernel.kernel} {kernel.finding}"
    yield from _proof_rows(diagnosis, out)
    yield from _tally_rows(diagnosis)
    if diagnosis.starts or diagnosis.changes:
        times = {0: "not started again", 1: "started once"}.get(diagnosis.starts, f"started {diagnosis.starts} times")
        yield "job", f"{times}; it {summary(diagnosis.changes) or 'changed no file'}"
    yield from (("note", note) for note in diagnosis.notes)
    if diagnosis.coverage and diagnosis.command == "crossref":
        yield "checked", str(diagnosis.coverage)
    if diagnosis.unavailable:
        yield "skipped", f"unavailable in torch {diagnosis.torch}: {'; '.join(diagnosis.unavailable)}"
    yield "details", short(out / DIAGNOSIS)


def ladder_of(diagnosis: Diagnosis) -> list[tuple[str, RungResult]]:
    """Returns each rung that was tried, after its name."""
    names = RUNGS | _OTHER_RUNGS.get(diagnosis.front_end, {})
    return [(names[step.rung], step) for step in diagnosis.ladder]


def _stages_text(diagnosis: Diagnosis) -> str:
    """Names the last stage after which it works, and the first after which it fails."""
    steps = [(_STOPPING.get(name, f"if compiling stops after {name}"), step) for name, step in ladder_of(diagnosis)]
    works, fails = ([words for words, step in steps if step.passes is passes] for passes in (True, False))
    return "it " + ", and ".join([*(f"works {each}" for each in works[-1:]), *(f"fails {each}" for each in fails[:1])])


def abridged(call: str) -> str:
    """Shortens a list of arguments, of which a foreach op may have hundreds."""
    if len(call) <= LONGEST_CALL:
        return call
    start, _, _ = call[:LONGEST_CALL].rpartition(", ")
    return f"{start or call[:LONGEST_CALL]}, ... ({DIAGNOSIS} has the rest)"


def error_rows(failure: Failure) -> Iterator[LabelledRow]:
    """Yields what a compile error says beyond its first line."""
    if failure.call:
        yield "in op", abridged(failure.call)
    if failure.raised_at and not failure.limit:
        yield "raised at", failure.raised_at
    for size in failure.data_dependent:
        made = "".join(f", made at {line_text(source)}" for source in size.source[:1])
        yield "size", f"{size.symbol} is data-dependent (unbacked){made}"


def _proof_rows(diagnosis: Diagnosis, out: Path) -> Iterator[LabelledRow]:
    replay = diagnosis.replay
    if diagnosis.proof:
        yield "proof", re.sub(r"^(?=fails)", "it ", diagnosis.proof.statement)
        if replay and diagnosis.command != "replay":
            yield "proof", _how_proven(replay)
    if diagnosis.proof and diagnosis.workload and diagnosis.workload.form is not Form.CALL:
        for label, name in (("fails", FAILING_PLAN), ("passes", PASSING_PLAN)):
            command = ["probe", "--plan", short(out / name), *diagnosis.flags, *diagnosis.workload.words]
            if replay and replay.folder and (name == FAILING_PLAN or not replay.confirmed):
                limits = [flag for flag in diagnosis.flags if flag != "--whole-callable"]
                command = ["replay", "--plan", short(out / name), *limits, short(Path(replay.folder))]
            yield label, shlex.join(["torchblame", *command])
    if replay and replay.folder:
        yield "capture", f"{short(Path(replay.folder))} holds {replay.call}"


def _how_proven(replay: Replay) -> str:
    where = f"shown in the job itself, held at {replay.call}" if replay.held else f"shown on a replay of {replay.call}"
    if replay.went_on:
        where += "; the job then ran to its end with the culprit off"
    if replay.confirmed:
        return f"{where}; a fresh start passes with the culprit off"
    if replay.unfinished:
        return f"{where}; a fresh start with the culprit off had {replay.unfinished}"
    return f"{where}; not confirmed in a fresh start (add --resume --confirm for that)"


def _tally_rows(diagnosis: Diagnosis) -> Iterator[LabelledRow]:
    tally = diagnosis.tally
    went_on = diagnosis.replay and diagnosis.replay.went_on
    if tally and (went_on or diagnosis.verdict in (Verdict.HEALTHY, Verdict.EXPECTED_DIFFERENCE, Verdict.INCONCLUSIVE)):
        yield "checked", str(tally)
        if tally.worst_rounding:
            yield "largest", str(tally.worst_rounding)


def phrase_of(culprit: Culprit) -> str:
    """Returns the words that name a culprit and its graph."""
    row = culprit.kind.row
    phrase = row.phrase.format(culprit.name)
    if culprit.graph:
        phrase += row.where.format(direction=f"{culprit.direction} " if culprit.direction else "", graph=culprit.graph)
    alike = f" (and {culprit.alike} more like it)" if culprit.alike else ""
    return phrase + (" (and all like it)" if culprit.everywhere else alike)


def _culprit_rows(culprit: Culprit, label: str, *, repeats: bool) -> Iterator[LabelledRow]:
    yield label, phrase_of(culprit)
    if culprit.detail:
        word = "why" if culprit.kind is Kind.LIMIT else "detail"
        yield "change" if culprit.kind.has(Trait.CONFIGURES) else word, culprit.detail
    if not repeats:
        if ops := [op for op in culprit.ops[:MOST_OPS] if op not in culprit.name]:
            yield "ops", ", ".join(ops)
        yield from (("source", line_text(source)) for source in culprit.source[:MOST_LINES])
    yield from (("change", advice) for advice in culprit.advice)
    places = list(dict.fromkeys(_place_text(each, culprit) for each in culprit.elsewhere))
    yield from (("also off", text) for text in places[:MOST_PLACES])
    if len(places) > MOST_PLACES:
        yield "also off", f"and {len(places) - MOST_PLACES} more, which are in {DIAGNOSIS}"


def _place_text(where: Place, culprit: Culprit) -> str:
    graph = " ".join(filter(None, ["in the", where.direction, "graph", where.graph and f"of {where.graph}"]))
    if where.source and [file_and_line(where.source[0])] == [file_and_line(each) for each in culprit.source[:1]]:
        return ", ".join(["the same line", *(f"in {each.module}" for each in where.source[:1] if each.module), graph])
    return ", ".join([*map(line_text, where.source[:1]), graph])


def _mismatch_rows(mismatch: Mismatch, *, with_source: bool) -> Iterator[LabelledRow]:
    if with_source:
        yield from (("called at", line_text(source)) for source in mismatch.source)
    yield from (("lie", str(lie)) for lie in mismatch.lies[:MOST_PLACES])
    if more := len(mismatch.lies[MOST_PLACES:]):
        yield "lie", f"and {more} more, which are in {DIAGNOSIS}"
    yield "inputs", abridged(mismatch.inputs)
    if mismatch.custom:
        places = (("declared", mismatch.definition), ("fake", mismatch.fake_kernel))
        yield from ((label, line_text(where)) for label, where in places if where)
        yield "fix", mismatch.advice


def line_text(source: Source) -> str:
    return f"{file_and_line(source)}   {source.text}" + (f"   (in {source.module})" if source.module else "")


def file_and_line(source: Source) -> str:
    return f"{file_name(source.file)}:{source.line}"


def file_name(file: str) -> str:
    """Returns a short name for a file: its path inside its library, or from the working directory."""
    if owner(file) in (Owner.LIBRARY, Owner.TORCH):
        return file.rpartition("-packages/")[2]
    return short(Path(file))


def short(path: Path) -> str:
    """Returns the path from the working directory if it lies inside it, and otherwise as it is."""
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def printable(value: str) -> str:
    """Replaces control characters, so that source lines and error messages cannot steer the terminal."""
    return _CONTROL.sub("?", value)
