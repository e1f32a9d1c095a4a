"""Each switch inside Dynamo changes what it traces."""

import pytest
import torch
from planting import agrees, line_of, named

from torchblame.model.decisions.decision import lasting_id
from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import Plan

TRACED = Plan()


class Spy:
    """A backend that keeps the ops of each graph, and the sizes of its tensors."""

    def __init__(self):
        self.ops, self.sizes = [], []

    def __call__(self, gm, inputs):
        values = [node.meta["example_value"] for node in gm.graph.find_nodes(op="placeholder")]
        self.sizes.append([[str(n) for n in x.shape] for x in values if isinstance(x, torch.Tensor)])
        self.ops.append([getattr(n.target, "__name__", n.target) for n in gm.graph.nodes if n.op.startswith("call")])
        return gm.forward


def spying(function, *calls, **options):
    def run():
        spy = Spy()
        compiled = torch.compile(function, backend=spy, **options)
        for args in calls:
            torch.testing.assert_close(compiled(*args), function(*args))
        return spy

    return run


def double(x):
    return x * 2


def test_one_dimension_can_be_made_static(under):
    run = spying(double, [torch.ones(3, 5)], dynamic=True)
    spy, outcome = under(TRACED, run)
    assert not any(size.isdigit() for size in spy.sizes[0][0])
    height, width = under(TRACED.without([named(outcome, Kind.SHAPE, "x.size(1)").id]), run)[0].sizes[0][0]
    assert (height.isdigit(), width) == (False, "5")


def test_static_beats_mark_dynamic_and_automatic_dynamic(under):
    marked = torch.ones(3, 5)
    torch._dynamo.mark_dynamic(marked, 0)
    spy = under(TRACED.only([Kind.SHAPE]), spying(double, [marked], [torch.ones(4, 6)]))[0]
    assert spy.sizes == [[["3", "5"]], [["4", "6"]]]


def test_static_shapes_may_recompile_past_the_usual_limit_but_not_without_end(under, monkeypatch):
    run = spying(double, *([torch.ones(size)] for size in range(2, 14)))
    spy, outcome = under(TRACED.only([Kind.SHAPE]), run)
    assert (len(spy.sizes), outcome.fallbacks) == (12, ())
    monkeypatch.setattr("torchblame.target.frontends.torch_compile._MANY_RECOMPILES", 10)
    assert under(TRACED.only([Kind.SHAPE]), run)[1].fallbacks == ("Dynamo hit its recompile limit",)


def test_duck_sizing_names_both_dimensions_and_can_be_undone(under):
    run = spying(double, [torch.ones(4, 4)], [torch.ones(4, 6)], dynamic=True)
    spy, outcome = under(TRACED, run)
    duck = named(outcome, Kind.DUCK_SIZING)
    assert (len(spy.sizes), duck.name) == (2, "duck sizing of x.size(1) and x.size(0)")
    assert len(under(TRACED.without([duck.id]), run)[0].sizes) == 1


@pytest.mark.parametrize("values", [(2, 3, 4), (0.5, 1.5, 2.5)], ids=["int", "float"])
def test_a_python_number_can_be_made_a_constant(under, values):
    def run():
        compiled = torch.compile(lambda x, factor: x * factor, backend="aot_eager")
        assert [compiled(torch.ones(1), value).item() for value in values] == list(values)

    outcome = under(TRACED, run)[1]
    number = named(outcome, Kind.SHAPE, f"Python {type(values[0]).__name__} factor")
    assert len(outcome.of(Kind.GRAPH)) == 2
    assert len(under(TRACED.without([number.id]), run)[1].of(Kind.GRAPH)) == 3


def inner(x):
    return x.cos()


def outer(x):
    x = x.sin()
    for _ in range(2):
        x = x.exp()
    x = inner(x)
    return x.tan()


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_function_can_be_left_to_run_eagerly(under, fullgraph):
    run = spying(outer, [torch.ones(2)], fullgraph=fullgraph)
    outcome = under(TRACED, run)[1]
    assert under(TRACED.without([named(outcome, Kind.FUNCTION, "inner").id]), run)[0].ops == [
        ["sin", "exp", "exp"],
        ["tan"],
    ]
    assert under(TRACED.without([named(outcome, Kind.FUNCTION, "outer").id]), run)[0].ops == [["cos"]]


def test_a_plan_may_name_a_decision_by_its_lasting_id(under):
    run = spying(outer, [torch.ones(2)])
    lasting = lasting_id(named(under(TRACED, run)[1], Kind.FUNCTION, "outer").id)
    assert lasting == "function:outer@test_dynamo.py"
    assert under(TRACED.without([lasting]), run)[0].ops == [["cos"]]


def test_an_inlined_function_has_the_line_that_calls_it_too(under):
    outcome = under(TRACED, spying(outer, [torch.ones(2)]))[1]
    lines = [source.line for source in named(outcome, Kind.FUNCTION, "inner").source]
    assert lines == [line_of(inner, "def"), line_of(outer, "inner")]


def test_tracing_can_stop_at_any_statement(under):
    run = spying(outer, [torch.ones(2)])
    statements = under(TRACED, run)[1].of(Kind.STATEMENT)
    assert [s.source[0].line for s in statements] == [line_of(outer, text) for text in ("sin", "for", "inner", "tan")]
    assert [s.ops for s in statements] == [("Tensor.sin",), ("Tensor.exp",), ("Tensor.cos",), ("Tensor.tan",)]
    ids = [statement.id for statement in statements]
    traced = [under(TRACED.only([Kind.STATEMENT], ids[:count]), run)[0].ops for count in range(4)]
    assert traced == [[], [["sin"]], [["sin", "exp", "exp"]], [["sin", "exp", "exp", "cos"]]]


def test_without_guards_each_call_is_traced_anew(under):
    run = spying(double, *[[torch.ones(2)]] * 3)
    spy, outcome = under(TRACED, run)
    assert len(spy.ops) == 1
    assert len(under(TRACED.without([named(outcome, Kind.GUARDS).id]), run)[0].ops) == 3


def test_switches_leave_the_tracing_that_cond_needs_alone(under):
    def branch(x):
        return torch.cond(x.sum() > 0, inner, double, (x,))

    assert under(TRACED.only([Kind.FUNCTION, Kind.STATEMENT]), agrees(branch, torch.ones(2), backend="eager"))[0]
