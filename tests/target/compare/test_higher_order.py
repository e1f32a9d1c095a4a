"""Graphs with higher-order ops are compared like any others, against float64 too."""

import pytest
import torch
from higher_order_programs import PROGRAMS, results, scanned
from torch._higher_order_ops import scan

from torchblame.target.compare.reference.interception import DtypeRecorder
from torchblame.target.higher_order.plain import made_plain

pytestmark = pytest.mark.hooks
trains_a_scan = pytest.mark.skipif(torch.__version__ < "2.13", reason="AOTAutograd refuses the backward of this scan")
COMPILABLE = [pytest.param(each, marks=[trains_a_scan] if each is scanned else []) for each in PROGRAMS]


@pytest.mark.parametrize("program", COMPILABLE)
def test_a_healthy_one_is_compared_in_both_directions(bench, program):
    *_, gradient = results(program, bench.compile(program, aot=True, fullgraph=True))
    bench.assert_clean(backward=int(gradient is not None))


@pytest.mark.parametrize("program", COMPILABLE)
def test_a_wrong_op_in_a_body_is_a_fault_by_float64(bench, program):
    results(program, bench.compile(program, {torch.tanh: torch.erf}, aot=True, fullgraph=True))
    assert bench.fault.eager_error < 1e-5 < 1e-3 < bench.fault.compiled_error


@trains_a_scan
def test_a_result_that_requires_grad_only_as_the_ops_output_is_no_fault(bench):
    def counted(x):
        return scan(lambda carry, row: ((carry[0] + 1, carry[1] + row), row * 2), (torch.ones(2), torch.ones(2)), x)

    (count, total), rows = bench.compile(counted, aot=True, fullgraph=True)(torch.randn(3, 2, requires_grad=True))
    (count.sum() + total.sum() + rows.sum()).backward()
    bench.assert_clean(backward=1)


def plain(op, bodies, *args):
    """Returns a function that calls the op's plain form on its own arguments, and then on these."""
    graph, root = torch.fx.Graph(), torch.nn.Module()
    given = graph.placeholder("given")
    for index, body in enumerate(bodies):
        setattr(root, f"body{index}", torch.fx.symbolic_trace(body))
    parts = [graph.get_attr(f"body{index}") for index in range(len(bodies))]
    graph.output(graph.call_function(op, (*parts, given, *args)))
    return made_plain(torch.fx.GraphModule(root, graph))


@pytest.mark.parametrize("length", [1, 2, 7])
def test_an_associative_scan_keeps_the_order_of_its_operands(length):
    scanning = plain(torch.ops.higher_order.associative_scan, [lambda a, b, c, d: (a * c, b * c + d)], ())
    decay, signal = torch.rand(2, length).double()
    state, expected = 0.0, []
    for a, b in zip(decay, signal, strict=True):
        expected.append(state := state * a + b)
    torch.testing.assert_close(scanning([decay, signal])[1], torch.stack(expected))


def test_a_loop_that_a_mode_keeps_from_ending_is_given_up():
    class Stalling(DtypeRecorder):
        def run(self, op, args, kwargs):
            return args[0].clone() if op is torch.ops.aten.div.Tensor else op(*args, **kwargs)

    halving = plain(torch.ops.higher_order.while_loop, [lambda x: x > 1, lambda x: (x / 2,)], ())
    assert halving([torch.tensor(8.0)]) == (1.0,)
    with pytest.raises(RuntimeError, match="not ended after 112 iterations"), Stalling(set()):
        halving([torch.tensor(8.0)])
