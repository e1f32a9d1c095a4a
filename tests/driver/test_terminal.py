"""The answer, as somebody reads it who has not read the manual."""

from pathlib import Path

from torchblame.driver.report.text import diagnosis_text
from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import Plan, Rung
from torchblame.model.diagnosis import Culprit, Diagnosis, Place, Proof, RungResult, Verdict
from torchblame.model.failure import Ending, Failure
from torchblame.model.source import Source

FILE = "/env/lib/python3.11/site-packages/models/layers.py"


def lines():
    source = [Source(FILE, 7, "return x.tanh()", f"blocks.{number}") for number in range(2)]
    culprit = Culprit(Kind.LOWERING, "aten.tanh", source=(source[0],), elsewhere=(Place("f", "forward", (source[1],)),))
    call = f"aten._foreach_add([{', '.join(['float32[64, 64]'] * 90)}])"
    diagnosis = Diagnosis(
        verdict=Verdict.FAULT,
        summary="compile error, in Inductor",
        culprits=(culprit,),
        failure=Failure(Ending.EXCEPTION, "LoweringException", message="no kernel", call=call),
        ladder=tuple(
            RungResult(rung, rung is not Rung.FULL) for rung in (Rung.AOT_AUTOGRAD, Rung.DECOMPOSITION, Rung.FULL)
        ),
        proof=Proof(Plan(), Plan(), "fails as it is; passes with only this changed"),
    )
    return diagnosis_text(diagnosis, Path("out"), "wait for a workaround").plain.splitlines()


def test_what_where_and_what_to_do_come_before_the_evidence():
    labels = [line[2:11].strip() for line in lines()[2:]]
    assert labels == ["failure", "culprit", "source", "also off", "next", "", "in op", "stages", "proof", "details"]


def test_no_line_is_long_or_says_a_thing_twice():
    text = "\n".join(lines())
    assert max(map(len, lines())) < 220
    assert (text.count("models/layers.py:7"), "site-packages" in text) == (1, False)
    assert "the same line, in blocks.1" in text


def test_the_stages_are_a_sentence():
    assert "it works if compiling stops after the decompositions, and fails when fully compiled" in "\n".join(lines())
