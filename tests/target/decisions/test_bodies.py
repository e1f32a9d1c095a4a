"""The decisions about higher-order ops, and about the ops in their bodies."""

import pytest
import torch
from higher_order_programs import (
    PROGRAMS,
    attended,
    checkpointed,
    in_regions,
    layer,
    mapped,
    results,
    scanned,
)
from planting import EVERYTHING, line_of, named

from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import Plan, Rung
from torchblame.target.higher_order.plain import made_plain

TANH = line_of(layer, "torch.tanh")


def compiled(program, **options):
    return lambda: results(program, torch.compile(program, fullgraph=True, **options))


@pytest.mark.parametrize("program", PROGRAMS)
def test_ops_in_a_body_that_are_off_are_not_compiled_and_give_the_same(under, program):
    plan, expected = Plan(Rung.DECOMPOSITION), results(program, program)
    traced = []

    def backend(gm, inputs):
        traced.append([node.target for part in gm.modules() for node in part.graph.nodes].count(torch.tanh))
        return made_plain(gm)

    tanh = named(under(Plan(), compiled(program, backend=backend))[1], Kind.BODY_OP, "tanh (in the ")
    assert tanh.source[0].line == (line_of(attended, "torch.tanh") if program is attended else TANH)
    under(Plan().without([tanh.id]), compiled(program, backend=backend))
    assert traced == [1, 0]
    torch.testing.assert_close(under(plan.only([Kind.BODY_OP]), compiled(program))[0], expected)


def test_an_op_that_is_off_follows_autocast_and_symbolic_sizes(under):
    def body(x, w):
        return (x @ w).repeat(x.size(0), 1, 1).max(0)[0]

    def program(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            return torch.utils.checkpoint.checkpoint(body, x[0], w, use_reentrant=False)

    actual, outcome = under(Plan(Rung.AOT_AUTOGRAD).only([Kind.BODY_OP]), compiled(program, dynamic=True))
    torch.testing.assert_close(actual, results(program, program))
    assert len(outcome.refused) == 3


def test_a_lowering_in_a_body_has_its_own_line_in_both_directions(under):
    outcome = under(EVERYTHING, compiled(scanned))[1]
    inside = [each for each in outcome.of(Kind.LOWERING) if each.source and each.source[0].line == TANH]
    assert {each.direction for each in inside} == {"forward", "backward"}
    assert all("(in the body of " in each.name for each in inside)
    assert {each.source[0].line for each in outcome.of(Kind.LOWERING) if each.name == "aten.tanh.default"} == {
        line_of(scanned, ".tanh()")
    }


def test_a_decomposition_in_a_body_has_its_own_line(under):
    outcome = under(Plan(Rung.DECOMPOSITION), compiled(mapped))[1]
    slope = [each for each in outcome.of(Kind.DECOMPOSITION) if each.name == "aten.tanh_backward.default"]
    assert {(each.source[0].line, each.detail) for each in slope} == {
        (TANH, "in the body of map"),
        (line_of(mapped, ".tanh()"), ""),
    }


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


def with_function(x, w):
    return Halved.apply(x @ w).tanh()


@pytest.mark.parametrize(
    ("program", "name"),
    [
        (in_regions, "nested_compile_region region"),
        (checkpointed, "checkpoint of layer"),
        (with_function, "autograd.Function Halved"),
    ],
)
def test_one_that_is_off_leaves_one_graph_without_it(under, program, name):
    graphs = []

    def backend(gm, inputs):
        graphs.append({str(node.target) for node in gm.graph.nodes})
        return made_plain(gm)

    decision = named(under(Plan(), compiled(program, backend=backend))[1], Kind.HIGHER_ORDER_OP, name)
    assert decision.source[0].text.startswith("def ")
    actual = under(Plan().without([decision.id]), compiled(program, backend=backend))[0]
    assert [decision.ops[0] in graph for graph in graphs] == [True, False]
    torch.testing.assert_close(actual, results(program, program))


@pytest.mark.parametrize("plan", [Plan(Rung.DYNAMO), Plan().only([Kind.OP]), Plan().only([Kind.GRAPH])])
def test_a_region_that_is_not_compiled_still_has_a_backward(under, plan):
    torch.testing.assert_close(under(plan, compiled(in_regions))[0], results(in_regions, in_regions))
