"""The manual says what the code does. `mkdocs build` checks the links between its pages."""

import ast
import re
import runpy
from pathlib import Path

import pytest

from torchblame.model.decisions.kinds import Kind

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
GIVE_A_REASON = ("InconclusiveError", "StoppedError", "RefusedError", "_broken", "unsure", "inconclusive")


def test_the_reference_of_commands_is_the_codes():
    script = runpy.run_path(str(DOCS / "commands.py"))
    assert script["PAGE"].read_text() == script["page"](), "run `python docs/commands.py`"


def test_every_kind_is_described():
    page = (DOCS / "reference" / "kinds.md").read_text()
    assert [kind.value for kind in Kind if f"`{kind.value}`" not in page] == []


def test_every_fixed_reason_for_inconclusive_is_in_troubleshooting():
    rows = re.findall(r"^\| (.+?) \|", (DOCS / "troubleshooting.md").read_text(), re.MULTILINE)
    keys = [re.sub(r" ?\(.*?\)", "", key).strip() for row in rows for key in row.split("; ")]
    reasons = [
        " ".join(
            each.value
            for each in ast.walk(call.args[getattr(call.func, "attr", "") == "inconclusive"])
            if isinstance(each, ast.Constant) and type(each.value) is str
        )
        for file in (ROOT / "src").rglob("*.py")
        for call in ast.walk(ast.parse(file.read_text()))
        if isinstance(call, ast.Call) and call.args and ast.unparse(call.func).rpartition(".")[2] in GIVE_A_REASON
    ]
    worded = [reason for reason in reasons if len(reason.split()) > 4]
    assert len(worded) > 20
    assert [reason for reason in worded if not any(key and key in reason for key in keys)] == []


@pytest.mark.parametrize("name", ["README.md", "CONTRIBUTING.md", "CHANGELOG.md"])
def test_links_from_outside_the_manual_lead_somewhere(name):
    links = re.findall(r"\]\((?!https?:)([^)#]+)#?([^)]*)\)", (ROOT / name).read_text())
    assert links
    for path, anchor in links:
        assert (ROOT / path).exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", (ROOT / path).read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], anchor
