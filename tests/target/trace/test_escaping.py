"""Source, names and error messages stay text wherever they are shown."""

import io
import json
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree

import pytest
from rich.console import Console

from torchblame.driver.report.html import PageFacts, page
from torchblame.driver.report.issue import issue_text
from torchblame.driver.report.tracefiles import files_of
from torchblame.driver.report.tracetext import trace_text
from torchblame.model.checks.kernels import KernelError
from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import Rung
from torchblame.model.diagnosis import Culprit, Cure, Diagnosis, RungResult, Verdict
from torchblame.model.failure import Ending, Failure
from torchblame.model.source import Source
from torchblame.model.trace import load, stored

MARKUP = "\"'></script></title><img src=x>&lt;\\N{{7*7}}[red]`*a*\x1b[2J/../"
FIELDS = ("function", "text", "target", "arguments", "reason", "type", "backend", "code", "module")
FAILURE = Failure(Ending.EXCEPTION, "ValueError", message=MARKUP)


@pytest.fixture(scope="module")
def trace(sample):
    def marked(fields):
        return fields | {name: MARKUP + fields[name] for name in FIELDS if fields.get(name)}

    content = json.loads(stored(sample).replace(b"Explanation:", b""), object_hook=marked)
    failure = {"ending": "exception", "what": "ValueError", "message": MARKUP}
    return load(json.dumps(content | {"notes": [MARKUP], "failure": failure}).encode())


@pytest.fixture(scope="module")
def diagnosis():
    source = (Source("<img src=x>.py", 1, MARKUP, MARKUP),)
    return Diagnosis(
        verdict=Verdict.FAULT,
        summary=MARKUP,
        culprits=(Culprit(Kind.PASS, MARKUP, (MARKUP,), source, detail=MARKUP),),
        failure=FAILURE,
        ladder=(RungResult(Rung.DYNAMO, True), RungResult(Rung.FULL, False, MARKUP)),
        cures=(Cure(MARKUP, MARKUP),),
        kernels=(KernelError(MARKUP, (MARKUP,), source, float("nan"), True),),
        notes=(MARKUP,),
    )


def report_of(trace, diagnosis):
    return page(trace, PageFacts(diagnosis, Path("out"), scripts={"repro.py": MARKUP}))


def test_in_html(trace, diagnosis):
    for report in (page(trace), report_of(trace, diagnosis)):
        assert b"<img" not in report
        assert b"&lt;img src=x&gt;&amp;lt;\\N{{7*7}}" in report
        assert report.count(b"</script>") == page(trace).count(b"<script")


def test_in_the_browser(trace, diagnosis, opened, tmp_path):
    (tmp_path / "report.html").write_bytes(report_of(trace, diagnosis))
    report = opened(tmp_path / "report.html")
    report.locator("#pass-list summary").first.click()
    report.locator("#schedule .box.fused").first.click()
    for place in ("h1", "#script-1", "#source", "#ops", "#part", "#details", "#pass-list", "#dynamo", "#notes"):
        assert MARKUP in report.text_content(place), place
    assert report.locator("img").count() == 0


def test_in_dot_and_svg_and_file_names(trace):
    files, problem = files_of(trace)
    assert problem is None
    assert not any(".." in PurePosixPath(name).parts for name in files)
    drawing = next(content for name, content in files.items() if name.endswith(".svg"))
    assert MARKUP.replace("\x1b", "?") in "".join(ElementTree.fromstring(drawing).itertext())


def test_in_the_terminal(trace):
    console = Console(file=io.StringIO(), soft_wrap=True)
    console.print(trace_text(trace, Path("out")))
    assert console.file.getvalue().count(MARKUP.replace("\x1b", "?")) >= 4
    assert "\x1b" not in console.file.getvalue()


def test_in_markdown(diagnosis):
    outside_of_fences = "".join(issue_text(diagnosis, "print()", ()).split("```")[::2])
    assert r"\<img src=x\>\&lt;" in outside_of_fences
    assert "><img" not in outside_of_fences
