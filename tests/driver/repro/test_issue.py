"""The draft of a bug report."""

import getpass

import pytest

from torchblame.driver.report.issue import anonymous, issue_text
from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import Rung
from torchblame.model.diagnosis import Culprit, Diagnosis, RungResult, Verdict
from torchblame.model.failure import Ending, Failure
from torchblame.model.source import Source


@pytest.fixture(autouse=True)
def account(monkeypatch):
    monkeypatch.setenv("HOME", "/cluster/people/u4711")
    monkeypatch.setattr(getpass, "getuser", lambda: "u4711")


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("/cluster/people/u4711/train.py", "~/train.py"),
        ("File '/home/other/x.py' and /Users/other/y.py", "File '~/x.py' and ~/y.py"),
        ("/root/x.py", "~/x.py"),
        ("/tmp/torchinductor_u4711/ab/kernel.cpp", "/tmp/torchinductor_USER/ab/kernel.cpp"),
        ("/scratch/u4711/run", "/scratch/USER/run"),
        ("u4711@node7", "USER@node7"),
        ("/data/u47110/root/home", "/data/u47110/root/home"),
    ],
)
def test_homes_and_the_users_name_are_stripped(text, left):
    assert anonymous(text) == left


def draft(message="wrong", line="y = x.neg()", repro="import torch\n"):
    diagnosis = Diagnosis(
        verdict=Verdict.FAULT,
        summary="compile error, in Inductor",
        culprits=(Culprit(Kind.LOWERING, "aten.neg.default", source=(Source("/home/other/model.py", 7, line),)),),
        failure=Failure(Ending.EXCEPTION, "KeyError", message=message),
        ladder=(RungResult(Rung.DYNAMO, True), RungResult(Rung.FULL, False)),
        settings_tried={"functorch.cse=False": False, "inductor.cpp.simdlen=1": True},
        torch="2.13.0",
    )
    return issue_text(diagnosis, repro, ["cuda"])


def test_it_has_what_maintainers_ask_for():
    text = draft()
    for part in (
        "```python\nimport torch\n```",
        "KeyError: wrong",
        "lowering of aten.neg.default",
        "model.py:7: y = x.neg()",
        "| Dynamo | passes |",
        "| inductor.cpp.simdlen=1 | passes |",
        "functorch.cse=False",
        "| torch | 2.13.0 |",
        "| Devices | cuda |",
    ):
        assert part in text
    assert "other" not in text


def test_the_users_text_stays_text():
    text = draft("```\n# at /cluster/people/u4711/x.py", "a[i](b) * <img> | @all", "x = '````'\n")
    assert "````text\nKeyError: ```\n# at ~/x.py\n````" in text
    assert "`````python\n" in text
    assert r"a\[i\](b) \* \<img\> \| \@all" in text
