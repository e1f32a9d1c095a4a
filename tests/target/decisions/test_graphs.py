"""Rungs, graphs, backends and single ops."""

import pytest
import torch
from planting import NO_KERNELS, agrees, gradients_agree, line_of, named

from torchblame.model.checks.comparison import Checking
from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import UNCOMPILED, Plan, Rung, Watch
from torchblame.target.compare import EagerChecker
from torchblame.target.decisions.dynamo import graphs
from torchblame.target.decisions.hooks import in_force
from torchblame.target.decisions.switchboard import Switchboard


def broken_in_two(x):
    x = x.sin()
    torch._dynamo.graph_break()
    return x.cos()


class Recorder:
    def __init__(self):
        self.graphs, self.options = [], None

    def __call__(self, gm, inputs, **options):
        self.graphs.append([node.name for node in gm.graph.nodes if node.op.startswith("call")])
        self.options = options
        return gm.forward


@pytest.mark.parametrize(
    ("rung", "aot_autograd", "kinds"),
    [
        (Rung.DYNAMO, False, set()),
        (Rung.AOT_AUTOGRAD, True, set()),
        (Rung.DECOMPOSITION, True, {Kind.DECOMPOSITION, Kind.PARTITIONER}),
        (Rung.INDUCTOR, True, {Kind.DECOMPOSITION, Kind.PARTITIONER, Kind.PASS}),
    ],
)
def test_each_rung_goes_one_stage_further_and_replaces_a_custom_backend(under, rung, aot_autograd, kinds):
    recorder = Recorder()
    right, outcome = under(NO_KERNELS.at(rung), gradients_agree(lambda x: x.tanh(), torch.randn(4), backend=recorder))
    assert right
    assert not recorder.graphs
    assert outcome.used_aot_autograd == aot_autograd
    assert {d.kind for d in outcome.of(Kind.DECOMPOSITION, Kind.PARTITIONER, Kind.PASS)} == kinds
    assert not [what for what in outcome.unavailable if not what.startswith("the setting")]


def test_uncompiled_keeps_cond_and_fullgraph_and_the_module_wrapper_working(under):
    def branch(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    def run():
        linear = torch.nn.Linear(2, 2)
        assert torch.compile(linear)._orig_mod is linear
        return gradients_agree(branch, torch.ones(3), fullgraph=True)()

    right, outcome = under(UNCOMPILED, run)
    assert right
    assert not outcome.decisions


def test_a_custom_backend_keeps_its_options_and_one_graph_can_be_left_out(under):
    def run():
        recorder = Recorder()
        assert agrees(broken_in_two, torch.randn(4), backend=recorder, options={"level": 3})()
        return recorder

    recorder, outcome = under(Plan(), run)
    assert (recorder.graphs, recorder.options) == ([["x"], ["cos"]], {"options": {"level": 3}})
    assert named(outcome, Kind.BACKEND).name == "Recorder object"
    assert under(Plan().without([named(outcome, Kind.GRAPH, "resumed").id]), run)[0].graphs == [["x"]]
    assert under(Plan().without([named(outcome, Kind.BACKEND).id]), run)[0].graphs == []


def chain(x, y):
    a = x.sin()
    y.add_(a)
    with torch.no_grad():
        scale = y.abs().amax()
    top, _ = a.view(x.shape[0], -1).max(0)
    return top * scale + y.sum()


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_op_that_is_off_runs_eagerly_between_compiled_parts(under, dynamic):
    def run():
        recorder = Recorder()
        assert agrees(chain, torch.randn(4, 3), torch.randn(4, 3), backend=recorder, dynamic=dynamic)()
        return recorder.graphs

    outcome = under(Plan(), run)[1]
    add = named(outcome, Kind.OP, "add_")
    before, after = under(Plan().without([add.id]), run)[0]
    assert add.source[0].line == line_of(chain, "add_")
    assert before == ["a"]
    assert "add_" not in after
    assert "scale" in after


@pytest.mark.parametrize("dynamic", [False, True])
def test_any_op_can_be_left_out_of_a_training_graph(under, dynamic):
    def function(x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            y = x @ x.t()
            y = y.relu()
        with torch.no_grad():
            scale = x.abs().amax()
        return y.float() * scale

    check, plan = gradients_agree(function, torch.randn(3, 5), dynamic=dynamic), Plan(Rung.AOT_AUTOGRAD)
    for op in under(plan, check)[1].of(Kind.OP):
        right, outcome = under(plan.without([op.id]), check)
        assert right, op.name
        assert outcome.refused == (op.id,)


def test_an_op_is_named_with_what_is_odd_about_its_inputs(under):
    def function(whole, part, nothing):
        return whole.sum() + part.prod() + nothing.mean()

    base = torch.ones(4)
    run = lambda: torch.compile(function)(base, base[1:], torch._efficientzerotensor(4))  # noqa: E731
    outcome = under(Plan(Rung.DYNAMO), run)[1]
    assert named(outcome, Kind.OP, "prod").name == "Tensor.prod (part shares memory with whole)"
    assert "nothing is a zero tensor" in named(outcome, Kind.OP, "mean").name


def test_a_graph_made_of_torchs_own_code_points_at_the_call(under):
    def run():
        parameter = torch.nn.Parameter(torch.ones(2))
        parameter.grad = torch.ones(2)
        torch.compile(torch.optim.SGD([parameter], lr=0.1).step)()

    outcome = under(Plan(Rung.DYNAMO), run)[1]
    assert {op.source[0].line for op in outcome.of(Kind.OP)} == {line_of(run, "torch.compile")}


def test_giving_up_is_reported(under):
    def refuse(gm, inputs):
        raise ValueError("no")

    def run():
        with torch._dynamo.config.patch(suppress_errors=True):
            torch.compile(lambda x: x + 1, backend=refuse)(torch.ones(1))
        with torch._dynamo.config.patch(recompile_limit=1):
            compiled = torch.compile(lambda x: x + 2, backend="eager", dynamic=False)
            compiled(torch.ones(1)), compiled(torch.ones(2))

    assert set(under(Plan(), run)[1].fallbacks) == {"Dynamo hit its recompile limit", "the compiler raised ValueError"}


def test_the_calls_of_a_graph_that_is_off_are_still_counted(places):
    checker, plan = EagerChecker(Checking(), print), Plan().only([Kind.GRAPH]).watching(Watch.EAGER)
    torch.compiler.reset()
    with in_force(plan, places, lambda event: None, lambda backend, graph: checker.backend(backend, graph.name)):
        torch.compile(lambda x: x + 1)(torch.ones(1))
    assert checker.tally.compared == 1


def test_the_hooks_of_a_workaround_are_not_taken_for_a_custom_backend(under):
    def with_a_workaround():
        with graphs.hook(Switchboard(Plan(), lambda event: None)):
            return torch.compile(lambda x: x.t())(torch.ones(2, 2))

    assert under(Plan(), with_a_workaround)[1].backends == ("inductor",)
