"""Internal. report.html: one file that needs no network.

All above the explorer is rendered here, through templates that escape. The explorer is drawn by the scripts in
`static/`, which put text into the page only as text nodes.
"""

import base64
import hashlib
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from msgspec.structs import replace

from torchblame.driver.report.html.explorer import packed, sources_in
from torchblame.driver.report.html.focus import guilty_passes
from torchblame.driver.report.html.listings import listings_of, tokenised, tokenised_diff
from torchblame.driver.report.html.plot import plot_of
from torchblame.driver.report.html.proof import RecordedProbe, decisions_in, of_the_search, plan_words, probe_rows
from torchblame.driver.report.html.times import times_of
from torchblame.driver.report.text import MOST_LINES, counted, file_name, ladder_of, phrase_of, rows
from torchblame.driver.report.tracetext import tallied, trace_summary
from torchblame.model.decisions.kinds import Kind
from torchblame.model.diagnosis import Culprit, Diagnosis
from torchblame.model.results import REPRO, WORKAROUND
from torchblame.model.source import Source
from torchblame.model.speed.diagnosis import SpeedDiagnosis
from torchblame.model.trace import Trace
from torchblame.model.workload import Form

_SCRIPTS: tuple[str, ...] = ("dom", "colours", "links", "list", "layout", "folds", "overview", "viewport", "schedule")
_SCRIPTS += ("details", "passes", "address", "search", "explorer", "page")
_PROOF_ROWS = ("fails", "passes")
# The page has sections of its own for these.
_OTHER_ROWS = ("source", "stages", "proof", "details", "or set")


@dataclass(frozen=True)
class PageFacts:
    """What an investigation adds to a trace."""

    diagnosis: Diagnosis
    out: Path
    probes: Sequence[RecordedProbe] = ()
    scripts: Mapping[str, str] = field(default_factory=dict)
    """The workaround and the repro, by file name."""
    untraced: str = ""
    """Why there is no trace, if there is none."""


def page(trace: Trace | None, findings: PageFacts | None = None) -> bytes:
    """Returns report.html for a trace, for a diagnosis, or for both."""
    culprits = findings.diagnosis.culprits if findings else ()
    facts = _of_findings(findings, trace) if findings else _of_trace(trace or Trace())
    return _rendered(trace, culprits, findings=findings, speed=None, **facts)


def speed_page(diagnosis: SpeedDiagnosis, trace: Trace) -> bytes:
    """Returns report.html for `torchblame slow`. Its explorer opens on the dearest culprit's line."""
    first = [Culprit(Kind.OP, cost.name, cost.ops, cost.source) for cost in diagnosis.culprits[:1]]
    facts = [("try", advice) for advice in diagnosis.advice] + [("note", note) for note in diagnosis.notes]
    own = {
        "verdict": diagnosis.verdict.value,
        "sentence": f"{diagnosis.summary[:1].upper()}{diagnosis.summary[1:]}.",
        "command": _command(diagnosis),
        "torch": diagnosis.torch,
        "facts": facts,
        **_marked([source for culprit in first for source in culprit.source[:MOST_LINES]]),
    }
    # The page ranks the breaks and recompiles, so it does not list them too.
    trace = replace(trace, breaks=(), recompiles=())
    return _rendered(trace, first, findings=None, speed=times_of(diagnosis), **_of_trace(trace) | own)


def _rendered(trace: Trace | None, culprits: Sequence[Culprit], **facts: Any) -> bytes:
    explorable = trace if trace and any(graph.dynamo for graph in trace.graphs) else None
    scripts = ["(() => {\n'use strict';\n" + "".join(_asset(f"static/{name}.js") for name in _SCRIPTS) + "})();\n"]
    if explorable:
        scripts.insert(0, _asset("vendor/dagre.min.js"))
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"place": _place, "tallied": tallied, "python": lambda code: tokenised(code.rstrip("\n"))}
    environment.filters["diff"] = tokenised_diff
    text = environment.get_template("report.html").render(
        trace=trace,
        data=explorable and packed(explorable, culprits),
        explorable={(each.file, each.line) for each in sources_in(explorable)} if explorable else set(),
        passes=guilty_passes(culprits, explorable) if explorable else [],
        style="".join(_asset(f"static/{name}.css") for name in ("page", "explorer", "times")),
        scripts=scripts,
        allowed_scripts=" ".join(f"'sha256-{_digest(script)}'" for script in scripts),
        licence=_asset("vendor/dagre.LICENSE"),
        **facts,
    )
    return text.encode(errors="replace")


def _of_findings(findings: PageFacts, trace: Trace | None) -> dict[str, Any]:
    diagnosis = findings.diagnosis
    sentence = diagnosis.summary[:1].upper() + diagnosis.summary[1:]
    blamed = [source for culprit in diagnosis.culprits for source in culprit.source[:MOST_LINES]]
    blamed += [
        place for each in diagnosis.mismatches for place in (each.fake_kernel, each.definition) if place and each.custom
    ]
    for culprit in diagnosis.culprits[:1]:
        sentence += f": {phrase_of(culprit)}" + "".join(f", at {_place(source)}" for source in culprit.source[:1])
    facts = list(rows(diagnosis, findings.out))
    return {
        "verdict": diagnosis.verdict.value,
        "sentence": f"{sentence}.",
        "command": _command(diagnosis),
        "torch": diagnosis.torch,
        "failure": diagnosis.failure,
        "facts": [row for row in facts if row[0] not in (*_PROOF_ROWS, *_OTHER_ROWS)],
        "captions": dict(_captions(diagnosis)),
        "reruns": [row for row in facts if row[0] in _PROOF_ROWS],
        "ladder": ladder_of(diagnosis),
        "probes": probe_rows(of_the_search(findings.probes), diagnosis),
        "plot": plot_of([kernel for kernel in diagnosis.kernels if not kernel.faulted]),
        "plan": plan_words(trace.plan, decisions_in(findings.probes)) if trace and trace.plan else None,
        **_marked(blamed or (diagnosis.failure.source if diagnosis.failure else ())),
    }


def _command(diagnosis: Diagnosis | SpeedDiagnosis) -> str:
    workload = diagnosis.workload
    if workload and workload.form is Form.CALL:
        return f"torchblame.{diagnosis.command}({workload.target})"
    return shlex.join(["torchblame", diagnosis.command, *(workload.words if workload else ())])


def _captions(diagnosis: Diagnosis) -> Iterator[tuple[str, str]]:
    if fix := diagnosis.workaround:
        yield WORKAROUND, f"verified; {fix.speed_text}"
    if repro := diagnosis.repro:
        size = counted(repro.ops, "op") if repro.ops else counted(repro.lines, "line")
        yield REPRO, f"{'verified' if repro.fresh else 'not checked in a fresh process'}; {size}"


def _of_trace(trace: Trace) -> dict[str, Any]:
    ending = f" The run ended with {str(trace.failure).rstrip('.')[:200]}." if trace.failure else ""
    command = shlex.join(["torchblame", "trace", *trace.workload.words]) if trace.workload else "torchblame.trace()"
    return {
        "verdict": "trace",
        "sentence": f"{trace_summary(trace)}.{ending}",
        "command": command,
        "torch": trace.torch,
        "failure": trace.failure,
        "facts": [],
        "plot": None,
        "plan": None,
        **_marked(trace.failure.source if trace.failure else ()),
    }


def _marked(sources: Sequence[Source]) -> dict[str, Any]:
    """Returns listings of these lines, with the first marked as guilty and the others as involved."""
    marks = {(source.file, source.line): "involved" for source in sources}
    marks |= {(source.file, source.line): "guilty" for source in sources[:1]}
    return {"listings": listings_of(sources, context=3), "marks": marks}


def _place(source: Source) -> str:
    return f"{Path(file_name(source.file)).name}:{source.line}"


def _asset(path: str) -> str:
    return files(__name__).joinpath(path).read_text(encoding="utf-8")


def _digest(script: str) -> str:
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
