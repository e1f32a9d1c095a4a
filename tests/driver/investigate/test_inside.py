"""The search goes on from a higher-order op to the op in its body, but only where that says more."""

import fake_compiler
import pytest
from fake_compiler import TYPICAL, FakeCompiler, decisions, needs
from msgspec.structs import replace

from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import Rung
from torchblame.model.source import Source

CALL = Source("train.py", 4)
BODY = [replace(op, source=(Source("cell.py", n), CALL)) for n, op in enumerate(decisions(Kind.BODY_OP, 4))]


@pytest.fixture(autouse=True)
def met_on_every_rung(monkeypatch):
    for kind in (Kind.BODY_OP, Kind.HIGHER_ORDER_OP):
        monkeypatch.setitem(fake_compiler._FIRST_RUNG, kind, Rung.DYNAMO)


def diagnose(bug, known=(*TYPICAL, *BODY), lowest=Rung.AOT_AUTOGRAD):
    def fails(on, request):
        return list(Rung).index(request.plan.rung) >= list(Rung).index(lowest) and needs(bug)(on, request)

    return FakeCompiler(fails, known).diagnose()


def in_the_body(*ids):
    return [*(replace(each, source=BODY[2].source[:1]) if each.id in ids else each for each in TYPICAL), *BODY]


@pytest.mark.parametrize(
    ("bug", "known", "culprit"),
    [
        ("op:3 body_op:2", in_the_body(), ["body_op:2"]),
        ("op:3", in_the_body(), ["op:3"]),
        ("op:3 body_op:0 body_op:1 body_op:2 body_op:3", in_the_body(), ["op:3"]),
        ("decomposition:7 decomposition:8 body_op:2", in_the_body("decomposition:7", "decomposition:8"), ["body_op:2"]),
        ("decomposition:3 body_op:2", in_the_body(), ["body_op:2"]),
        ("lowering:9 body_op:2", in_the_body("lowering:9"), ["lowering:9"]),
    ],
    ids=["one op", "no op", "every op", "several in the body", "on the line of the call", "one in the body"],
)
def test_the_culprit_is_an_op_in_the_body_where_that_says_more(bug, known, culprit):
    assert [each.id for each in diagnose(bug, known).culprits] == culprit


def test_a_pass_gets_the_line_in_the_body_that_it_needs():
    known = [*(replace(each, source=()) if each.kind is Kind.PASS else each for each in TYPICAL), *BODY]
    (culprit,) = diagnose("pass:5 op:3 body_op:2", known).culprits
    assert (culprit.id, culprit.source[0]) == ("pass:5", BODY[2].source[0])


def test_in_dynamo_a_region_comes_before_the_graph_that_holds_it():
    diagnosis = diagnose("graph:0 higher_order_op:1", [*TYPICAL, *decisions(Kind.HIGHER_ORDER_OP, 3)], Rung.DYNAMO)
    assert ([each.id for each in diagnosis.culprits], diagnosis.stage) == (["higher_order_op:1"], "dynamo")
